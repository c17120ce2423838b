cmake_minimum_required(VERSION 3.25)
project(lanner VERSION 0.1.0 LANGUAGES CXX)

option(LANNER_CUDA "Build the CUDA backend if nvcc is found" ON)
option(LANNER_VULKAN "Build the Vulkan backend if its headers and glslc are found" ON)
option(LANNER_TESTS "Build the tests" ON)
# Most of a file's compile time goes on headers and templates that its neighbours need too.
option(CMAKE_UNITY_BUILD "Compile the files of each library as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(LANNER_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")
set(LANNER_LIBFUZZER "" CACHE STRING "libFuzzer's library, to build the fuzzers with")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Contraction is off because a result must not depend on where the compiler chose to fuse.
# The linkage warning is for headers, and GCC takes the files of a unity build for such.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
if(LANNER_SANITIZE)
  add_compile_options(-fsanitize=${LANNER_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${LANNER_SANITIZE})
endif()

include(cmake/targets.cmake)
if(LANNER_CUDA)
  include(cmake/cuda.cmake)
endif()
if(LANNER_VULKAN)
  include(cmake/vulkan.cmake)
endif()
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

set(LANNER_FOLDERS
  base media quant checkpoint program models hub backends/common backends/reference backends/cpu
  backends/cuda backends/vulkan backends/suite offload parallel cache scheduler speculation
  text/tokenizer text/jinja text/chat text/grammar text/reply engine measure
  api server cli c entry)
if(NOT LANNER_CUDA)
  list(REMOVE_ITEM LANNER_FOLDERS backends/cuda)
endif()
if(NOT LANNER_VULKAN)
  list(REMOVE_ITEM LANNER_FOLDERS backends/vulkan)
endif()
foreach(folder IN LISTS LANNER_FOLDERS)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${folder}/CMakeLists.txt)
    add_subdirectory(src/${folder})
  endif()
endforeach()

if(LANNER_TESTS)
  enable_testing()
  add_custom_target(unit_tests)  # what CTest runs
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_lists CONFIGURE_DEPENDS tests/CMakeLists.txt)
  foreach(list IN LISTS test_lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endif()
