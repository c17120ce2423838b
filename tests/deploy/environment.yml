# The proxy under test, and the checker of the workflow. `make test` installs them into .env/proxy, since the proxy's
# libraries clash with clang's.
channels: [conda-forge, nodefaults]
dependencies:
  - nginx=1.31.1
  - actionlint=1.7.12
