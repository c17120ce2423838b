# What every file is compiled and linked with, by system and compiler.

# Contraction is off because a result must not depend on where the compiler chose to fuse.
# The linkage warning is for headers, and GCC takes the files of a unity build for such.
if(MSVC)
  # clang-cl ignores the options of some files, which only tune their speed.
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:/clang:-ffp-contract=off;/clang:-fno-math-errno>"
    "$<$<COMPILE_LANGUAGE:CXX>:-Wno-unknown-argument;-Wno-unused-command-line-argument>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/utf-8,/Zc:preprocessor>")
else()
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<PLATFORM_ID:Linux>>:-fno-semantic-interposition>"
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
endif()

# The files of base/os, and their tests, that this build leaves out.
if(WIN32)
  set(LANNER_OTHER_SYSTEMS "linux|macos|posix")
elseif(APPLE)
  set(LANNER_OTHER_SYSTEMS "linux|windows")
else()
  set(LANNER_OTHER_SYSTEMS "macos|windows")
endif()

if(WIN32)
  add_compile_definitions(_WIN32_WINNT=0x0A00 NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
endif()
# Each thread gets the 8 MiB of stack that the limits on nesting assume.
if(MINGW)
  add_link_options(LINKER:--stack,8388608 -static)
  # GCC spills AVX registers as if the stack were aligned for them, which on Windows it is not.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wa,-muse-unaligned-vector-move,-mbig-obj>)
elseif(MSVC)
  add_link_options(LINKER:/STACK:8388608)
  # For __builtin_cpu_supports.
  execute_process(OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND ${CMAKE_CXX_COMPILER} /clang:--rtlib=compiler-rt /clang:-print-libgcc-file-name)
  cmake_path(SET builtins "${builtins}")
  link_libraries(${builtins})
endif()
