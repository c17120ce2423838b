# Enables CUDA if nvcc is here, and else turns LANNER_CUDA off for this run.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(EXISTS /dev/nvidiactl OR EXISTS /proc/driver/nvidia)
    message(WARNING "This machine has an NVIDIA card but no nvcc, so lanner will not use CUDA. "
                    "Install the CUDA toolkit, then run `make clean all`.")
  endif()
  set(LANNER_CUDA OFF)
  return()
endif()

if(NOT WIN32)  # where nvcc takes only Microsoft's compiler, which it finds on the PATH
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for newer cards.
set(default_cards "80;90a-real")
set(CMAKE_CUDA_ARCHITECTURES "${default_cards}" CACHE STRING "The cards to compile for")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
find_package(CUDAToolkit 12.4 REQUIRED)

# Blackwell runs the portable kernels, so its machine code is assembled from Ampere's PTX. Naming it
# among the architectures would compile every source twice more, which takes far longer.
if(CMAKE_CUDA_ARCHITECTURES STREQUAL default_cards)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_80,code=sm_100")
    string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_80,code=sm_120")
  else()
    message(NOTICE "This nvcc is older than 12.8, so on Blackwell the driver will compile "
                   "lanner's kernels at the first start.")
  endif()
  string(APPEND CMAKE_CUDA_FLAGS " -Xfatbin=-compress-all")
endif()
