# liblanner.so holds the engine, the server and the command line, and exports only lanner.h. Its
# own copy of libstdc++ is hidden in it, so the one in the calling process does not matter.
add_library(liblanner SHARED generation.cpp handles.cpp model.cpp)
target_link_libraries(liblanner PRIVATE lanner_cli)
target_link_options(liblanner PRIVATE -static-libstdc++ LINKER:--as-needed LINKER:--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  # Its threads and thread-local values could outlive a dlclose.
  LINKER:-z,nodelete)
set_source_files_properties(handles.cpp PROPERTIES
  COMPILE_DEFINITIONS LANNER_VERSION="${PROJECT_VERSION}")
set_target_properties(liblanner PROPERTIES OUTPUT_NAME lanner SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_executable(launcher main.cpp)
target_include_directories(launcher PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(launcher PRIVATE liblanner)
# A linker with a sysroot does not find the library's own needs.
target_link_options(launcher PRIVATE LINKER:--as-needed LINKER:--allow-shlib-undefined)
set_target_properties(launcher PROPERTIES
  OUTPUT_NAME lanner RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

include(${PROJECT_SOURCE_DIR}/cmake/install.cmake)
