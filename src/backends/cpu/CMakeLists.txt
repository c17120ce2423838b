# File by file: GCC limits inlining in a large unit, and these loops rely on it.
set(CMAKE_UNITY_BUILD OFF)

file(GLOB sources CONFIGURE_DEPENDS *.cpp cache/*.cpp)
add_library(lanner_cpu STATIC ${sources})
target_link_libraries(lanner_cpu PUBLIC lanner_backends_common)

# lanner_kernels(NAME FLAGS...): the folder kernels/, compiled for one instruction set. Always
# optimized: the kernels rely on inlining, both for speed and to keep their instructions to
# themselves.
function(lanner_kernels name)
  file(GLOB sources CONFIGURE_DEPENDS kernels/*.cpp)
  string(TOUPPER ${name} upper)
  add_library(lanner_cpu_${name} OBJECT ${sources})
  target_link_libraries(lanner_cpu_${name} PRIVATE lanner_program)
  target_compile_definitions(lanner_cpu_${name} PRIVATE LANNER_ISA=${name} LANNER_ISA_${upper})
  target_compile_options(lanner_cpu_${name} PRIVATE -O2 -fno-math-errno ${ARGN})
  # Instrumenting a set takes minutes. They share their source, so the portable one stands for all.
  if(name STREQUAL "portable")
    target_compile_options(lanner_cpu_${name} PRIVATE -fno-sanitize-address-use-after-scope
      -fno-sanitize=null,alignment,object-size,pointer-overflow)
  else()
    target_compile_options(lanner_cpu_${name} PRIVATE -fno-sanitize=all)
  endif()
  target_sources(lanner_cpu PRIVATE $<TARGET_OBJECTS:lanner_cpu_${name}>)
endfunction()

lanner_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  lanner_kernels(avx2 ${avx2})
  lanner_kernels(avxvnni ${avx2} -mavxvnni -DLANNER_ISA_AVX2)
  lanner_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16)
elseif(APPLE)  # whose compilers assume the dot product
  lanner_kernels(neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  lanner_kernels(neon -march=armv8.2-a+dotprod)
endif()
