lanner_library(engine
  lanner_hub lanner_speculation lanner_chat lanner_reply lanner_grammar lanner_tokenizer
  lanner_checkpoint lanner_media lanner_offload lanner_parallel lanner_reference lanner_cpu)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
target_link_libraries(lanner_engine PRIVATE OpenSSL::Crypto)
if(TARGET lanner_vulkan)
  target_link_libraries(lanner_engine PRIVATE lanner_vulkan)
  set_property(SOURCE load/devices.cpp APPEND PROPERTY COMPILE_DEFINITIONS LANNER_WITH_VULKAN)
endif()
if(TARGET lanner_cuda)
  target_link_libraries(lanner_engine PRIVATE lanner_cuda)
  set_property(SOURCE load/devices.cpp APPEND PROPERTY COMPILE_DEFINITIONS LANNER_WITH_CUDA)
endif()
