lanner_library(chat lanner_jinja)
