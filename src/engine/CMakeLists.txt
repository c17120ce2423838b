lanner_library(engine
  lanner_models lanner_scheduler lanner_chat lanner_reply lanner_grammar lanner_tokenizer
  lanner_checkpoint lanner_reference lanner_cpu)
if(TARGET lanner_cuda)
  target_link_libraries(lanner_engine PRIVATE lanner_cuda)
  set_source_files_properties(devices.cpp PROPERTIES COMPILE_DEFINITIONS LANNER_WITH_CUDA)
endif()
