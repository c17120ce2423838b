# The cross compiler of `make windows`.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_win-64=14.3.0
