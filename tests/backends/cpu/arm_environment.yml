# The cross compiler of test_other_processors.py, which installs it into build/arm.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-aarch64=14.3.0
  - sysroot_linux-aarch64=2.28
