find_package(prometheus-cpp REQUIRED)
# Only the header: httplib's CMake target would also compile in its TLS and compression.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

lanner_library(server lanner_engine)
target_link_libraries(lanner_server PRIVATE prometheus-cpp::core)
target_include_directories(lanner_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS openapi.json)
file(READ openapi.json openapi)
string(CONFIGURE "${openapi}" openapi @ONLY)
file(CONFIGURE OUTPUT openapi.cpp @ONLY CONTENT [[
#include "server/openapi.h"
const std::string_view lanner::kOpenApi = R"json(@openapi@)json";
]])
target_sources(lanner_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/openapi.cpp)
