# The op suite alone, for test_other_processors.py to cross-compile. It needs no library built for
# Arm: fmt and spdlog come as headers, and GoogleTest as source.
cmake_minimum_required(VERSION 3.25)
project(lanner_arm LANGUAGES C CXX)
set(PROJECT_SOURCE_DIR ${LANNER_ROOT})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_link_options(-static -pthread)
add_subdirectory(${GOOGLETEST_SOURCE} googletest)

add_compile_options(-O2 -ffp-contract=off -idirafter ${LANNER_ROOT}/.env/build/include)
add_compile_definitions(FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL)
include(${LANNER_ROOT}/cmake/targets.cmake)
enable_testing()
add_custom_target(unit_tests)
set(base ${LANNER_ROOT}/src/base)
add_library(lanner_base STATIC ${base}/error.cpp ${base}/json.cpp ${base}/log.cpp
  ${base}/option_name.cpp
  ${base}/progress.cpp ${base}/thread_pool.cpp ${base}/os/linux.cpp ${base}/os/posix.cpp)
target_link_libraries(lanner_base PUBLIC ${CMAKE_DL_LIBS})
target_include_directories(lanner_base PUBLIC ${LANNER_ROOT}/src)
foreach(folder src/quant src/program src/backends/common src/backends/reference src/backends/cpu
               src/backends/suite tests/backends/suite tests/backends)
  add_subdirectory(${LANNER_ROOT}/${folder} ${folder})
endforeach()
