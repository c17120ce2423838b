# What `make macos` links with.
channels: [conda-forge, nodefaults]
dependencies:
  - libcurl=8.18.0
  - openssl=3.6.2
  - libjpeg-turbo=3.0.0
  - libpng=1.6.43
  - zlib=1.3.2
  - libwebp-base=1.4.0
  - libedit=3.1.20250104
