lanner_library(reference lanner_program)
# Plain loops, which the compiler is left to vectorize.
target_compile_options(lanner_reference PRIVATE $<$<CONFIG:Release>:-O3>)
