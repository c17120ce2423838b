# Each shader, and for those with a fast path, the macro that selects it.
file(GLOB shaders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shaders shaders/*.comp)
list(TRANSFORM shaders REPLACE "\\.comp$" "")
list(REMOVE_ITEM shaders attend_tiles multiply_direct multiply_slices probe_layout)
list(APPEND shaders attend_tiles.COOPERATIVE multiply_slices.COOPERATIVE
  multiply_direct.COOPERATIVE multiply_tiles.COOPERATIVE probe.COOPERATIVE probe_layout.COOPERATIVE
  multiply_rows.INTEGER_DOT multiply_tiles.F16_ARITHMETIC)

foreach(shader IN LISTS shaders)
  string(REPLACE "." ";-D" arguments ${shader})
  list(POP_FRONT arguments source)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source}.comp)
  set(words ${CMAKE_CURRENT_BINARY_DIR}/${shader}.words)
  add_custom_command(OUTPUT ${words} DEPENDS ${source} DEPFILE ${words}.d VERBATIM
    COMMAND ${GLSLC} --target-env=vulkan1.2 -O -Werror -mfmt=num -MD ${arguments} ${source} -o ${words})
  list(APPEND compiled ${words})
  string(MAKE_C_IDENTIFIER ${shader} array)
  string(APPEND EMBEDDED_SHADERS "  static const uint32_t ${array}[] = {\n#include \"${shader}.words\"\n"
                                 "  };\n  if (name == \"${shader}\") return ${array};\n")
endforeach()
configure_file(shader_code.cpp.in shader_code.cpp @ONLY)

lanner_library(vulkan lanner_backends_common)
target_sources(lanner_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/shader_code.cpp ${compiled})
# Apart, so that the rest can be linted before the shaders are compiled.
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/shader_code.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(lanner_vulkan PRIVATE Vulkan::Headers)
target_compile_definitions(lanner_vulkan PRIVATE VK_NO_PROTOTYPES)
