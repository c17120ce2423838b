# Builds and tests on each system, with the targets that people use. A tag such as v1.2.0 also makes a release.
name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: make test

  unix:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, image: "nvidia/cuda:13.0.0-devel-ubuntu24.04" }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, image: "nvidia/cuda:13.0.0-devel-ubuntu24.04" }
          - { name: macos-arm64, runner: macos-15, image: "" }
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 120
    steps:
      - if: matrix.image
        run: apt-get update && apt-get install -y --no-install-recommends ca-certificates curl git make
      - uses: actions/checkout@v5
      - run: make test-unit test-dist
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.name }}", path: dist/lanner-*, if-no-files-found: error }

  # The zip and the wheel for the CPU and Vulkan.
  windows:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends wine wine64
      - run: make test-windows
      - uses: actions/upload-artifact@v4
        with: { name: windows, path: dist/lanner-*, if-no-files-found: error }

  # That wheel on a real Windows. It holds the same program and library as the zip.
  windows-wheel:
    needs: windows
    runs-on: windows-2022
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with: { name: windows, path: dist }
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - run: pip install pytest==9.2.0
      - run: python -m pytest ports/tests/test_wheel.py

  # The zip with CUDA, which needs Microsoft's compiler.
  windows-msvc:
    runs-on: windows-2022
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: ilammy/msvc-dev-cmd@v1
      - uses: Jimver/cuda-toolkit@v0.2.28
        with:
          cuda: 13.0.0
          method: network
          sub-packages: '["nvcc", "cudart", "crt", "nvvm", "nvptxcompiler", "thrust"]'
      - uses: msys2/setup-msys2@v2
        with: { install: make, path-type: inherit }
      - shell: msys2 {0}
        run: |
          rm /usr/bin/link.exe  # it would hide Microsoft's linker
          make test-unit test-dist
      - uses: actions/upload-artifact@v4
        with: { name: windows-msvc, path: dist/lanner-*, if-no-files-found: error }

  release:
    if: github.ref_type == 'tag'
    needs: [test, unix, windows-wheel, windows-msvc]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with: { path: dist, merge-multiple: true }
      - name: Check that the tag names the version that was built
        run: test -e "dist/lanner-${GITHUB_REF_NAME#v}-linux-x86_64.tar.gz"
      - run: make checksums
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "CHANGELOG.md lists the changes."
