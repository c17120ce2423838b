find_package(PkgConfig REQUIRED)
pkg_check_modules(jinja_unicode REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
lanner_library(jinja lanner_tokenizer)
target_link_libraries(lanner_jinja PRIVATE PkgConfig::jinja_unicode)
