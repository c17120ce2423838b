# Most of an unoptimized build is spent reading the same headers, so the sanitizer builds read them
# once. The release build does not, and so still notices a missing include.

set(common_headers
  <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <filesystem> <functional>
  <future> <map> <memory> <mutex> <optional> <random> <ranges> <set> <span> <string> <thread>
  <unordered_map> <variant> <vector> <nlohmann/json.hpp>)

# A precompiled header suits only the flags that it was made with, and a test's differ from a
# library's. Code with flags of its own goes without.
file(CONFIGURE OUTPUT empty.cpp CONTENT "int main() {}\n")
add_library(library_headers STATIC EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
target_precompile_headers(library_headers PRIVATE ${common_headers})
target_link_libraries(library_headers PRIVATE nlohmann_json::nlohmann_json)
if(LANNER_TESTS)
  add_executable(test_headers EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
  target_precompile_headers(test_headers PRIVATE ${common_headers} <gtest/gtest.h>)
  target_link_libraries(test_headers PRIVATE nlohmann_json::nlohmann_json GTest::gtest_main)
endif()

function(use_precompiled_headers folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(options ${target} COMPILE_OPTIONS)
    if(target MATCHES "_test$")
      target_precompile_headers(${target} REUSE_FROM test_headers)
    elseif(target MATCHES "^lanner_" AND NOT options MATCHES "-O[1-3]")
      target_precompile_headers(${target} REUSE_FROM library_headers)
    else()
      continue()
    endif()
    get_target_property(sources ${target} SOURCES)
    foreach(source IN LISTS sources)
      get_source_file_property(options ${source} TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
      if(options)
        set_source_files_properties(${source} TARGET_DIRECTORY ${target}
          PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endforeach()
  get_directory_property(subfolders DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(subfolder IN LISTS subfolders)
    use_precompiled_headers(${subfolder})
  endforeach()
endfunction()

use_precompiled_headers(${PROJECT_SOURCE_DIR})
