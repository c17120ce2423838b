# What `make arm` links with.
channels: [conda-forge, nodefaults]
dependencies:
  - pcre2=10.47
  - libutf8proc=2.11.3
  - libcurl=8.18.0
  - openssl=3.6.5
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - zlib=1.3.2
  - libwebp-base=1.6.0
  - libedit=3.1.20260512
