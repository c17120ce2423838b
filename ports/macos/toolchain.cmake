set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(port macos)
include(${CMAKE_CURRENT_LIST_DIR}/../cross.cmake)

# CMake wants a program for each tool, where Zig has one for all.
file(GLOB zig ${port_tools}/lib/python3.??/site-packages/ziglang/zig)
function(zig_tool variable name)
  set(script ${port_tools}/bin/zig-${name})
  string(JOIN " " arguments ${name} ${ARGN})
  file(CONFIGURE OUTPUT ${script} CONTENT "#!/bin/sh\nexec '${zig}' ${arguments} \"$@\"\n" @ONLY)
  file(CHMOD ${script} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(${variable} ${script} CACHE FILEPATH "")
endfunction()
set(options -target aarch64-macos.14.0 -g0 -fno-sanitize=undefined)
zig_tool(CMAKE_C_COMPILER cc ${options})
zig_tool(CMAKE_CXX_COMPILER c++ ${options})
zig_tool(CMAKE_AR ar)
zig_tool(CMAKE_RANLIB ranlib)
# Nothing is installed from this build, so nothing needs the tool that CMake insists on.
set(CMAKE_INSTALL_NAME_TOOL false CACHE FILEPATH "")

# In Microsoft's library these iterators are not pointers. This build finds code that assumes they are.
string(JOIN " " CMAKE_CXX_FLAGS_INIT "-include ${CMAKE_CURRENT_LIST_DIR}/float_fix.h"
  -D_LIBCPP_ABI_USE_WRAP_ITER_IN_STD_ARRAY -D_LIBCPP_ABI_USE_WRAP_ITER_IN_STD_STRING_VIEW)
