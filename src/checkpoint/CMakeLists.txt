find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
lanner_library(checkpoint lanner_quant)
target_link_libraries(lanner_checkpoint PRIVATE CURL::libcurl OpenSSL::Crypto)
