# The op suite of src/backends/suite, and the toy models. Tests compile at -O0, which is too slow.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(op_suite STATIC ${sources})
target_include_directories(op_suite PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(op_suite PRIVATE -O1)
target_link_libraries(op_suite PUBLIC lanner_suite)
