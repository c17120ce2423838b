cmake_minimum_required(VERSION 3.16)
project(chat LANGUAGES C)

find_package(lanner 0.1 REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE lanner::lanner)
