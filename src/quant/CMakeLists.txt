lanner_library(quant lanner_base)
# The encoders' loops are written for the vectorizer, which must be free to turn a branch into a select.
set_source_files_properties(encode.cpp PROPERTIES COMPILE_OPTIONS
  "-ftree-vectorize;-fno-trapping-math;-fno-math-errno")
