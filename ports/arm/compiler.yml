# The cross compiler of `make arm`.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-aarch64=14.3.0
  - sysroot_linux-aarch64=2.28
