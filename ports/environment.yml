# What packs a release and tests it, on every system. `make dist` installs it into .env/dist.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12.15
  - pip=26.2.1
  - pip: [hatchling==1.33.0, openai==3.76.1, pexpect==4.9.0, pytest==9.2.0]
