set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(port arm)
include(${CMAKE_CURRENT_LIST_DIR}/../cross.cmake)

set(CMAKE_C_COMPILER ${port_tools}/bin/aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${port_tools}/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_BUILD_RPATH ${LANNER_LIBRARIES}/lib)
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,-rpath-link,${LANNER_LIBRARIES}/lib)
set(CMAKE_CROSSCOMPILING_EMULATOR
  qemu-aarch64 -cpu neoverse-n1 -L ${port_tools}/aarch64-conda-linux-gnu/sysroot)
