# Writes chat_page_files.cpp, with the page's own files and KaTeX's.

find_path(KATEX_FOLDER katex.min.js REQUIRED HINTS ${LANNER_LIBRARIES}/lib/node_modules/katex/dist
  PATH_SUFFIXES ../share/javascript/katex
    ../lib/node_modules/katex/dist ../../lib/node_modules/katex/dist ../../node_modules/katex/dist)

function(embed_page_file name path)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE ".." "\\\\x\\0" bytes "${bytes}")
  set(page_files "${page_files}{\"${name}\", \"${bytes}\"sv},\n" PARENT_SCOPE)
endfunction()

file(GLOB page_paths CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/assets/*)
foreach(path IN LISTS page_paths)
  cmake_path(GET path FILENAME name)
  embed_page_file(${name} ${path})
endforeach()
file(GLOB katex_fonts RELATIVE ${KATEX_FOLDER} ${KATEX_FOLDER}/fonts/*.woff2)
foreach(name katex.min.js katex.min.css ${katex_fonts})
  embed_page_file(${name} ${KATEX_FOLDER}/${name})
endforeach()

file(CONFIGURE OUTPUT chat_page_files.cpp @ONLY CONTENT [[
#include "server/page/chat_page.h"
std::span<const lanner::ChatPageFile> lanner::chat_page_files() {
  using namespace std::string_view_literals;
  static constexpr ChatPageFile files[] = {@page_files@};
  return files;
}
]])
