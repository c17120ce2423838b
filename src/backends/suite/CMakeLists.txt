set(CMAKE_UNITY_BUILD OFF)
lanner_library(suite lanner_backends_common)
# Enough for making weights and comparing rows, and much quicker to compile.
target_compile_options(lanner_suite PRIVATE -O1)
