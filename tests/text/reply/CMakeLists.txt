lanner_test(reply lanner_reply)
lanner_driver(reply_time lanner_reply)
target_include_directories(reply_time_driver PRIVATE ${PROJECT_SOURCE_DIR}/tests)
