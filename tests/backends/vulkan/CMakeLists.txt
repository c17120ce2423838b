if(TARGET lanner_vulkan)
  lanner_test(vulkan lanner_suite lanner_vulkan)
endif()
