find_path(TOML_INCLUDE_DIR toml++/toml.h REQUIRED)

lanner_library(entry lanner_cli lanner_server)
target_include_directories(lanner_entry SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
# Apart, since the parser takes long to compile and seldom changes.
set_source_files_properties(toml_file.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)

# The command in one file, for use in the checkout.
add_executable(lanner main.cpp)
target_link_libraries(lanner PRIVATE lanner_entry)

# The library holds the engine, the server and the command line, and exports only lanner.h.
add_library(liblanner SHARED $<TARGET_OBJECTS:lanner_c> $<TARGET_OBJECTS:lanner_entry>)
target_link_libraries(liblanner PRIVATE lanner_c lanner_entry)
set_target_properties(liblanner PROPERTIES OUTPUT_NAME lanner SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The installed command. It holds none of the engine, so that a package has that only once.
add_executable(launcher main.cpp)
target_include_directories(launcher PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(launcher PRIVATE liblanner)
set_target_properties(launcher PROPERTIES
  OUTPUT_NAME lanner RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(header ${PROJECT_SOURCE_DIR}/src/c/lanner.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} declarations)
string(REGEX MATCHALL "lanner_[a-z0-9_]+\\(" exports "${declarations}")
list(TRANSFORM exports REPLACE "\\($" "")
list(REMOVE_DUPLICATES exports)

if(WIN32)
  list(JOIN exports "\n" exports)
  file(CONFIGURE OUTPUT lanner.def CONTENT "EXPORTS\n${exports}\n")
  target_sources(liblanner PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/lanner.def)
  set_target_properties(liblanner PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib
    ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  set(manifest ${PROJECT_SOURCE_DIR}/ports/windows/lanner.manifest)
  if(MINGW)  # whose linker takes one only as a resource
    file(CONFIGURE OUTPUT manifest.rc CONTENT "1 24 \"${manifest}\"\n")
    set(manifest ${CMAKE_CURRENT_BINARY_DIR}/manifest.rc)
  endif()
  target_sources(lanner PRIVATE ${manifest})
  target_sources(launcher PRIVATE ${manifest})
elseif(APPLE)
  list(JOIN exports "\n_" exports)
  file(CONFIGURE OUTPUT exports.txt CONTENT "_${exports}\n")
  target_link_options(liblanner PRIVATE
    LINKER:-exported_symbols_list,${CMAKE_CURRENT_BINARY_DIR}/exports.txt)
else()
  # An RPATH, not a RUNPATH, so that it also serves the libraries' own needs.
  target_link_options(lanner PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)
  # Its own copy of libstdc++ is hidden in it, so the one in the calling process does not matter.
  target_link_options(liblanner PRIVATE -static-libstdc++ LINKER:--as-needed LINKER:--no-undefined
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
    # Its threads and thread-local values could outlive a dlclose.
    LINKER:-z,nodelete)
  set_target_properties(liblanner PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  # A linker with a sysroot does not find the library's own needs.
  target_link_options(launcher PRIVATE LINKER:--as-needed LINKER:--allow-shlib-undefined)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/install.cmake)
