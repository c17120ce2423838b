lanner_library(parallel lanner_program ${CMAKE_DL_LIBS})

# Open MPI is not linked. One that is here at build time is the last place to look at run time.
find_program(LANNER_MPIRUN mpirun)
if(LANNER_MPIRUN)
  set_property(SOURCE mpi.cpp PROPERTY COMPILE_DEFINITIONS LANNER_MPIRUN="${LANNER_MPIRUN}")
endif()
