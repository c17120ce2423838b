# What building lanner needs. `make` installs it into .env/build.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=14.4.0
  - sysroot_linux-64=2.28
  - cmake=4.3.3
  - ninja=1.13.2
  - ccache=4.14
  - pkg-config=0.29.2
  - libvulkan-headers=1.4.341.0
  - libvulkan-loader=1.4.341.0
  - shaderc=2026.3
  - pcre2=10.47
  - libutf8proc=2.11.3
  - nlohmann_json=3.12.0
  - cpp-httplib=0.43.2
  - libcurl=8.20.0
  - openssl=3.6.5
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - zlib=1.3.2
  - libwebp-base=1.6.0
  - cli11=2.7.2
  - tomlplusplus=3.3.0
  - fmt=12.1.0
  - spdlog=1.17.0
  - patchelf=0.19.2
  - libedit=3.1.20260512
  - gtest=1.17.0
  - openmpi=5.0.11
