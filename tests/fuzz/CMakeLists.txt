# One libFuzzer program for each NAME_fuzzer.cpp. `make fuzz` runs them.
if(NOT LANNER_LIBFUZZER)
  return()
endif()

add_library(lanner_fuzzing STATIC EXCLUDE_FROM_ALL fuzzing.cpp mutator.cpp)
target_include_directories(lanner_fuzzing PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(lanner_fuzzing PUBLIC lanner_base)
add_custom_target(fuzzers)
if(LANNER_SANITIZE MATCHES fuzzer)
  # Where the time goes: unoptimized, one schema takes a tenth of a second.
  target_compile_options(lanner_base PRIVATE -O1)
  target_compile_options(lanner_grammar PRIVATE -O1)
  # The fuzzers run no CPU kernel, and compiling those takes minutes.
  set_property(TARGET lanner_cpu PROPERTY SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/no_cpu_backend.cpp)
endif()

function(lanner_fuzzer name)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}_fuzzer.cpp)
  # Whole, since libFuzzer looks for the mutator through a weak symbol.
  target_link_libraries(${name}_fuzzer PRIVATE
    $<LINK_LIBRARY:WHOLE_ARCHIVE,lanner_fuzzing> ${ARGN} ${LANNER_LIBFUZZER})
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

lanner_fuzzer(gguf lanner_models lanner_chat)
lanner_fuzzer(safetensors lanner_models)
lanner_fuzzer(tokenizer lanner_tokenizer)
lanner_fuzzer(jinja lanner_jinja)
lanner_fuzzer(grammar lanner_grammar)
lanner_fuzzer(reply lanner_reply)
lanner_fuzzer(image lanner_media)
lanner_fuzzer(request lanner_server)
