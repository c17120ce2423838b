lanner_library(cache lanner_base)
