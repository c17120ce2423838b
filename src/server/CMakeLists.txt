# Only the header: httplib's CMake target would also compile in its TLS and compression.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

find_package(OpenSSL REQUIRED COMPONENTS SSL)

lanner_library(server lanner_api)
target_link_libraries(lanner_server PRIVATE OpenSSL::SSL)
target_compile_definitions(lanner_server PRIVATE LANNER_VERSION="${PROJECT_VERSION}")
target_include_directories(lanner_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS openapi.json)
file(READ openapi.json openapi)
string(CONFIGURE "${openapi}" openapi @ONLY)
file(CONFIGURE OUTPUT openapi_text.cpp @ONLY CONTENT [[
#include "server/openapi.h"
const std::string_view lanner::kOpenApi = R"json(@openapi@)json";
]])
target_sources(lanner_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/openapi_text.cpp)

include(page/embed.cmake)
target_sources(lanner_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/chat_page_files.cpp)

# Apart: httplib's macros stay in one file, and an edit to the page recompiles only the page.
set_property(SOURCE http/http.cpp ${CMAKE_CURRENT_BINARY_DIR}/chat_page_files.cpp
  PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(WIN32)  # where OpenSSL's header brings the macros of windows.h
  set_property(SOURCE http/tls.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endif()
