find_package(spdlog REQUIRED)
lanner_library(base fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
target_link_libraries(lanner_base PRIVATE spdlog::spdlog)
