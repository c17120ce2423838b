# Most of an unoptimized build is spent reading the same headers, so the sanitizer builds read them
# once. The release build does not, and so still notices a missing include.

set(common_headers
  <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <filesystem> <functional>
  <future> <map> <memory> <mutex> <optional> <random> <ranges> <set> <span> <string> <thread>
  <unordered_map> <variant> <vector> <nlohmann/json.hpp>)

# A precompiled header suits only the flags that it was made with, and a program's differ from a
# library's. Code with flags of its own goes without.
file(CONFIGURE OUTPUT empty.cpp CONTENT "int main() {}\n")
add_library(headers_for_STATIC_LIBRARY STATIC EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
add_executable(headers_for_EXECUTABLE EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
target_precompile_headers(headers_for_STATIC_LIBRARY PRIVATE ${common_headers})
target_precompile_headers(headers_for_EXECUTABLE PRIVATE ${common_headers}
  $<$<BOOL:${LANNER_TESTS}>:<gtest/gtest.h$<ANGLE-R>>)
target_link_libraries(headers_for_STATIC_LIBRARY PRIVATE nlohmann_json::nlohmann_json)
target_link_libraries(headers_for_EXECUTABLE PRIVATE nlohmann_json::nlohmann_json)

function(use_precompiled_headers folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    get_target_property(options ${target} COMPILE_OPTIONS)
    if(NOT TARGET headers_for_${type} OR target MATCHES "^headers_for_" OR options MATCHES "-O[1-3]")
      continue()
    endif()
    target_precompile_headers(${target} REUSE_FROM headers_for_${type})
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
