if(TARGET lanner_vulkan)
  lanner_test(vulkan op_suite lanner_vulkan)
endif()
