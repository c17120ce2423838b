# The proxy under test. `make test` installs it into .env/proxy, since its libraries clash with clang's.
channels: [conda-forge, nodefaults]
dependencies:
  - nginx=1.31.1
