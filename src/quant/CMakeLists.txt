lanner_library(quant lanner_base)
