find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

lanner_library(cli lanner_api lanner_measure)
target_link_libraries(lanner_cli PRIVATE CLI11::CLI11 PkgConfig::libedit)
# Where GNU libiconv is installed, its header takes the place of the C library's.
find_library(ICONV_LIBRARY iconv)
if(ICONV_LIBRARY)
  target_link_libraries(lanner_cli PRIVATE ${ICONV_LIBRARY})
endif()
set_source_files_properties(command_line.cpp doctor.cpp PROPERTIES
  COMPILE_DEFINITIONS LANNER_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
