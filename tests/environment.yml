# The linters, and the oracles that the tests compare with. `make test` installs them into .env/test.
channels: [conda-forge, nodefaults]
dependencies:
  - clang=22.1.0
  - clang-tools=22.1.0
  - python=3.12.15
  - pip=26.2.1
  - numpy=2.5.4
  - pytorch-cpu=2.13.0
  - mesa-lavapipe=26.2.3
  - vulkan-validation-layers=1.4.341.0
