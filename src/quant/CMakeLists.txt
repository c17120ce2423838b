lanner_library(quant lanner_base)
# These loops are written for the vectorizer, which must be free to turn a branch into a select.
set_source_files_properties(encode.cpp format.cpp PROPERTIES COMPILE_OPTIONS
  "-ftree-vectorize;-fno-trapping-math;-fno-math-errno")
