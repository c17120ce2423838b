# lanner_find_headers(PACKAGE TARGET HEADER): a library of which lanner uses only the headers. Its
# package may also name a binary, which would be the wrong system's, or one more library to carry.
macro(lanner_find_headers package target header)
  if(LINUX AND NOT CMAKE_CROSSCOMPILING)
    find_package(${package} REQUIRED)
  else()
    find_path(${package}_INCLUDE_DIR ${header} REQUIRED)
    add_library(${target} INTERFACE IMPORTED)
    target_include_directories(${target} INTERFACE ${${package}_INCLUDE_DIR})
  endif()
endmacro()

# lanner_library(NAME DEPENDENCIES...): the static library lanner_NAME, from the sources under
# this folder.
function(lanner_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  list(FILTER sources EXCLUDE REGEX "/(main|${LANNER_OTHER_SYSTEMS})\\.cpp$")
  add_library(lanner_${name} STATIC ${sources})
  target_include_directories(lanner_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(lanner_${name} PUBLIC ${ARGN})
endfunction()

# lanner_test(NAME DEPENDENCIES...): the GoogleTest program NAME_test, from this folder's sources.
# A *_driver.cpp is left out: it is a program of its own, which the Python tests run.
function(lanner_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX "(_driver|/(${LANNER_OTHER_SYSTEMS})_test)\\.cpp$")
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # Assertion macros take several times as long to optimize as to run.
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  add_dependencies(unit_tests ${name}_test)
endfunction()

# lanner_gpu_tests(NAME FILTER): moves the cases of NAME_test that need a GPU into tests of their own,
# which CTest lists as skipped where there is none. In FILTER, GPU stands for the device's name.
function(lanner_gpu_tests name filter)
  set(others "-")
  foreach(gpu cuda vulkan)
    string(REPLACE GPU ${gpu} cases ${filter})
    string(APPEND others "${cases}:")
    add_test(NAME ${name}_on_${gpu} COMMAND ${name}_test --gtest_filter=${cases})
    # Failures are listed after the skips, so a run that has any cannot match.
    set_tests_properties(${name}_on_${gpu} PROPERTIES RESOURCE_LOCK gpu
      SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests.\n((.  SKIPPED |WARNING: filter)[^\n]*\n)*$")
  endforeach()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT GTEST_FILTER=${others})
endfunction()

# lanner_driver(NAME DEPENDENCIES...): the program NAME_driver, from NAME_driver.cpp.
function(lanner_driver name)
  add_executable(${name}_driver ${name}_driver.cpp)
  target_compile_options(${name}_driver PRIVATE -O0)
  target_link_libraries(${name}_driver PRIVATE ${ARGN})
endfunction()
