# What `make windows` links with. A later libcurl brings ICU, which would double the zip.
channels: [conda-forge, nodefaults]
dependencies:
  - pcre2=10.47
  - libcurl=8.18.0
  - openssl=3.6.4
  - libjpeg-turbo=3.2.0
  - libpng=1.6.58
  - zlib=1.3.2
  - libwebp-base=1.6.0
