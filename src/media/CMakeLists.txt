find_package(PkgConfig REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(media_codecs REQUIRED IMPORTED_TARGET GLOBAL libjpeg libpng libwebpdemux libwebp)
lanner_library(media lanner_base)
target_link_libraries(lanner_media PRIVATE PkgConfig::media_codecs OpenSSL::Crypto)
# Its loops over pixels are written for the vectorizer.
target_compile_options(lanner_media PRIVATE $<$<CONFIG:Release>:-O3>)
