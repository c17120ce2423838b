# The compiler that environment.yml installs on this machine.

set(LANNER_LIBRARIES $ENV{LANNER_ENV})
if(CMAKE_HOST_APPLE)
  set(compiler clang++)
  set(CMAKE_OSX_SYSROOT macosx CACHE STRING "")
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "")
  # The environment's libc++ goes with the program, so what the system's own has does not matter.
  set(CMAKE_CXX_FLAGS_INIT
    "-D_LIBCPP_DISABLE_AVAILABILITY -include ${CMAKE_CURRENT_LIST_DIR}/macos/float_fix.h")
  set(CMAKE_BUILD_RPATH ${LANNER_LIBRARIES}/lib)
  foreach(kind EXE SHARED)
    set(CMAKE_${kind}_LINKER_FLAGS_INIT -L${LANNER_LIBRARIES}/lib)
  endforeach()
elseif(CMAKE_HOST_WIN32)
  # nvcc needs Microsoft's compiler, and the CPU's kernels need GCC's vectors. clang-cl has those,
  # and its objects link with Microsoft's.
  set(compiler clang-cl.exe)
  file(TO_CMAKE_PATH ${LANNER_LIBRARIES} LANNER_LIBRARIES)
else()
  cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
  set(compiler ${processor}-conda-linux-gnu-g++)
endif()

set(CMAKE_CXX_COMPILER ${LANNER_LIBRARIES}/bin/${compiler} CACHE FILEPATH "")
set(CMAKE_PREFIX_PATH ${LANNER_LIBRARIES} CACHE PATH "")
