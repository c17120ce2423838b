# The installed tree carries every library that is not the system's, and can be moved.

include(CMakePackageConfigHelpers)

if(APPLE)
  set_target_properties(liblanner PROPERTIES INSTALL_RPATH @loader_path/lanner)
  set_target_properties(launcher PROPERTIES INSTALL_RPATH @loader_path/../lib)
else()
  set_target_properties(liblanner PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  set_target_properties(launcher PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
endif()
# These are edited once copied, so those of an earlier install, which may be running, go first.
install(CODE [[
  set(tree "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
  file(GLOB old "${tree}/lib/liblanner.*" "${tree}/lib/lanner/lib*")
  file(REMOVE "${tree}/bin/lanner" ${old})
]])
install(TARGETS launcher DESTINATION bin)
install(TARGETS liblanner EXPORT lanner
  RUNTIME DESTINATION bin LIBRARY DESTINATION lib ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
install(FILES ${PROJECT_SOURCE_DIR}/src/c/lanner.h DESTINATION include)

set_target_properties(liblanner PROPERTIES EXPORT_NAME lanner)
install(EXPORT lanner NAMESPACE lanner:: FILE lannerConfig.cmake DESTINATION lib/cmake/lanner)
write_basic_package_version_file(lannerConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/lannerConfigVersion.cmake DESTINATION lib/cmake/lanner)

configure_file(lanner.pc.in lanner.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/lanner.pc DESTINATION lib/pkgconfig)

# A build from a distribution's packages has nothing to carry.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_folder)
cmake_path(GET compiler_folder PARENT_PATH environment)
if(LANNER_LIBRARIES AND NOT LINUX)
  install(CODE "
    set(libraries \"${LANNER_LIBRARIES}\")
    set(library $<TARGET_FILE_NAME:liblanner>)
    include(\"${PROJECT_SOURCE_DIR}/cmake/bundle.cmake\")")
elseif(EXISTS ${environment}/conda-meta)
  install(CODE "
    execute_process(COMMAND_ERROR_IS_FATAL ANY
      COMMAND \"${PROJECT_SOURCE_DIR}/tools/bundle_libraries.sh\"
              \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\" \"${environment}\" \"${CMAKE_NM}\")")
endif()
