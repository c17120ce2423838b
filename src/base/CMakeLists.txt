lanner_find_headers(spdlog spdlog::spdlog_header_only spdlog/spdlog.h)
lanner_library(base fmt::fmt nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
# These two files hold fmt's and spdlog's code: liblanner.so can use no shared C++ library.
target_include_directories(lanner_base SYSTEM PRIVATE
  $<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_INCLUDE_DIRECTORIES>)
set_source_files_properties(error.cpp PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY)
set_source_files_properties(log.cpp PROPERTIES
  COMPILE_DEFINITIONS "FMT_HEADER_ONLY;SPDLOG_FMT_EXTERNAL" COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
if(WIN32)
  target_link_libraries(lanner_base PUBLIC ws2_32 advapi32 winmm)
  # Apart, so that the macros of windows.h stay in one file.
  set_property(SOURCE os/windows.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endif()
