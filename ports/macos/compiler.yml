# The cross compiler of `make macos`. Zig carries clang, libc++ and the headers of macOS.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12.15
  - pip=26.2.1
  - pip: [ziglang==0.17.1]
