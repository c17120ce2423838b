# Turns LANNER_VULKAN off if its tools are missing. The loader is not linked, but opened at run time.
find_package(VulkanHeaders 1.3.255 QUIET)
find_program(GLSLC glslc)
if(NOT VulkanHeaders_FOUND OR NOT GLSLC)
  message(NOTICE "Building without Vulkan, which needs its headers (1.3.255 or later) and glslc")
  set(LANNER_VULKAN OFF)
endif()
