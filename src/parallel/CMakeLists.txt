lanner_library(parallel lanner_program)

# Only the headers of Open MPI, NCCL and the NVIDIA driver: their libraries are loaded on demand.
if(LINUX AND NOT CMAKE_CROSSCOMPILING)
  find_path(LANNER_MPI_INCLUDE_DIR mpi.h PATH_SUFFIXES ${CMAKE_LIBRARY_ARCHITECTURE}/openmpi REQUIRED)
  target_include_directories(lanner_parallel SYSTEM PRIVATE ${LANNER_MPI_INCLUDE_DIR})
  set_property(SOURCE mpi_transport.cpp
    PROPERTY COMPILE_DEFINITIONS LANNER_MPI_INCLUDE_DIR="${LANNER_MPI_INCLUDE_DIR}")
endif()

if(LANNER_CUDA)
  target_include_directories(lanner_parallel SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_property(SOURCE all_reduce.cpp APPEND PROPERTY COMPILE_DEFINITIONS LANNER_HAS_CUDA_HEADER)
  find_file(LANNER_NCCL_HEADER nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_HOME}/include)
  if(LANNER_NCCL_HEADER)
    set_property(SOURCE all_reduce.cpp
      APPEND PROPERTY COMPILE_DEFINITIONS LANNER_NCCL_HEADER="${LANNER_NCCL_HEADER}")
  elseif(LINUX)
    message(WARNING "There is no nccl.h, so sums between GPUs will go through host memory, which "
                    "is slow. To use several GPUs, install NCCL or set NCCL_HOME, and build again.")
  endif()
endif()
