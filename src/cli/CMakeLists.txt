lanner_find_headers(CLI11 CLI11::CLI11 CLI/CLI.hpp)

lanner_library(cli lanner_api lanner_measure)
target_link_libraries(lanner_cli PRIVATE CLI11::CLI11)
# Windows has no libedit, and its console edits lines itself.
if(WIN32)
  set_property(SOURCE chat/libedit_lines.cpp PROPERTY HEADER_FILE_ONLY ON)
else()
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
  target_link_libraries(lanner_cli PRIVATE PkgConfig::libedit)
  set_property(SOURCE chat/terminal_lines.cpp PROPERTY HEADER_FILE_ONLY ON)
endif()
set_source_files_properties(command_line.cpp doctor.cpp PROPERTIES
  COMPILE_DEFINITIONS LANNER_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
