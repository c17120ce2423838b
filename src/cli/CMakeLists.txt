find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)

lanner_library(cli lanner_server)
target_link_libraries(lanner_cli PRIVATE CLI11::CLI11 PkgConfig::libedit)
set_source_files_properties(command_line.cpp PROPERTIES
  COMPILE_DEFINITIONS LANNER_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)

add_executable(lanner main.cpp)
target_link_libraries(lanner PRIVATE lanner_cli)

# The installed tree carries every library that is not the system's, and can be moved. The search
# path is an RPATH, not a RUNPATH, so that it also serves those libraries' own needs.
set_target_properties(lanner PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib/lanner" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
target_link_options(lanner PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)
install(TARGETS lanner RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION bin)
install(RUNTIME_DEPENDENCY_SET libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|util)\\.so"
  POST_EXCLUDE_REGEXES "^/(usr/)?lib"
  LIBRARY DESTINATION lib/lanner)
# CMake strips only its own targets, and this library is nine tenths debugging information.
install(CODE "set(strip \"${CMAKE_STRIP}\")" CODE [[
  file(GLOB library "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/lanner/libstdc++.so.6.*")
  if(library AND CMAKE_INSTALL_DO_STRIP)
    execute_process(COMMAND ${strip} --strip-unneeded ${library})
  endif()
]])
