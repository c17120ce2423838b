lanner_library(base fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
# The one file that formats holds fmt's code: liblanner.so can use no shared C++ library.
set_source_files_properties(error.cpp PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY)
