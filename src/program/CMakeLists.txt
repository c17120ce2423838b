lanner_library(program lanner_quant)
# The sampler relies on the compiler to vectorize its passes over the vocabulary.
set_source_files_properties(sampler.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
