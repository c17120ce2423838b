# What the cross builds share. make_port.sh has put the tools and libraries of `port` in place.

cmake_path(ABSOLUTE_PATH port BASE_DIRECTORY $ENV{LANNER_ENV}/.. NORMALIZE OUTPUT_VARIABLE folder)
set(port_tools ${folder}/compiler)
set(LANNER_LIBRARIES ${folder}/libraries)
if(CMAKE_SYSTEM_NAME STREQUAL Windows)
  string(APPEND LANNER_LIBRARIES /Library)
endif()

set(CMAKE_FIND_ROOT_PATH ${LANNER_LIBRARIES})
set(CMAKE_PREFIX_PATH ${LANNER_LIBRARIES})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(ENV{PKG_CONFIG_LIBDIR} ${LANNER_LIBRARIES}/lib/pkgconfig)
