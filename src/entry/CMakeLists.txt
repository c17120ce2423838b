find_path(TOML_INCLUDE_DIR toml++/toml.h REQUIRED)

lanner_library(entry lanner_cli lanner_server)
target_include_directories(lanner_entry SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
# Apart, since the parser takes long to compile and seldom changes.
set_source_files_properties(toml_file.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)

# The command in one file, for use in the checkout.
add_executable(lanner main.cpp)
target_link_libraries(lanner PRIVATE lanner_entry)
# An RPATH, not a RUNPATH, so that it also serves the libraries' own needs.
target_link_options(lanner PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)

# liblanner.so holds the engine, the server and the command line, and exports only lanner.h. Its
# own copy of libstdc++ is hidden in it, so the one in the calling process does not matter.
add_library(liblanner SHARED $<TARGET_OBJECTS:lanner_c> $<TARGET_OBJECTS:lanner_entry>)
target_link_libraries(liblanner PRIVATE lanner_c lanner_entry)
target_link_options(liblanner PRIVATE -static-libstdc++ LINKER:--as-needed LINKER:--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  # Its threads and thread-local values could outlive a dlclose.
  LINKER:-z,nodelete)
set_target_properties(liblanner PROPERTIES OUTPUT_NAME lanner SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# The installed command. It holds none of the engine, so that a package has that only once.
add_executable(launcher main.cpp)
target_include_directories(launcher PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(launcher PRIVATE liblanner)
# A linker with a sysroot does not find the library's own needs.
target_link_options(launcher PRIVATE LINKER:--as-needed LINKER:--allow-shlib-undefined)
set_target_properties(launcher PROPERTIES
  OUTPUT_NAME lanner RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

include(${PROJECT_SOURCE_DIR}/cmake/install.cmake)
