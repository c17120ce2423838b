# Everything is installed inside the checkout, under .env and build; nothing needs root.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PREFIX ?= $(HOME)/.local
PRESET ?= release
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
FUZZ_SECONDS ?= 600
# For a new build folder: CMAKE_OPTIONS=-DLANNER_CUDA=OFF leaves out that backend.
CMAKE_OPTIONS ?=

# With its default shell, the make of a Mac ignores the PATH that is set below.
SHELL := /bin/bash
ENV := $(or $(realpath .env),$(CURDIR)/.env)
ifneq ($(words $(CURDIR) $(ENV)),2)
$(error make cannot build in a folder whose path has a space. Move the checkout out of "$(CURDIR)")
endif
# Named after their contents, so that a changed pin reinstalls and a mere checkout does not.
BUILD_ENV := $(ENV)/build/.ready-$(firstword $(shell cksum <environment.yml))
TEST_ENV := $(ENV)/test/.ready-$(firstword $(shell cksum <tests/environment.yml))
ORACLES := $(ENV)/test/.oracles-$(firstword $(shell cat tests/requirements.txt tests/models/drafters/requirements.txt | cksum))
PROXY_ENV := $(ENV)/proxy/.ready-$(firstword $(shell cksum <tests/deploy/environment.yml))
PYTHON := $(ENV)/test/bin/python
DIST_ENV := $(ENV)/dist/.ready-$(firstword $(shell cksum <ports/environment.yml))
ON_WINDOWS := $(findstring _NT,$(shell uname -s))
DIST_PYTHON := $(ENV)/dist/$(if $(ON_WINDOWS),,bin/)python
PORT := $(filter windows macos arm,$(PRESET))
PORT_ENV := $(PORT:%=$(ENV)/%/.ready-$(firstword $(shell cat /dev/null $(PORT:%=ports/%/*.yml) | cksum)))
BUILD := $(if $(filter release,$(PRESET)),build,build/$(PRESET))

export LANNER_ENV := $(ENV)/build$(if $(ON_WINDOWS),/Library)
export PATH := $(LANNER_ENV)/bin:$(PATH)
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: all run install test test-unit test-python test-sanitize test-long lint format target clean
.PHONY: fuzz run-fuzzers dist test-dist checksums windows test-windows macos arm test-arm

all: $(BUILD)/build.ninja
	@cmake --build $(BUILD) -j $(JOBS) --target lanner

# make target T=program_test builds one target.
target: $(BUILD)/build.ninja
	@cmake --build $(BUILD) -j $(JOBS) --target $(T)

run: all
	@$(BUILD)/bin/lanner run $(MODEL) "What is the capital of France?" --temperature 0 </dev/null
	@if [ -t 0 ] && [ -t 1 ]; then $(BUILD)/bin/lanner run $(MODEL); fi

install: $(BUILD)/build.ninja
	@cmake --build $(BUILD) -j $(JOBS) --target launcher
	@cmake --install $(BUILD) --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))" --strip

# An archive and a wheel, in dist/.
dist: $(DIST_ENV)
	@rm -rf $(BUILD)/tree
	@$(MAKE) --no-print-directory install PREFIX=$(BUILD)/tree DESTDIR=
	@$(DIST_PYTHON) ports/make_dist.py $(BUILD)/tree $(if $(ON_WINDOWS),--variant msvc)
	@$(MAKE) --no-print-directory checksums

checksums:
	@cd dist && $(if $(shell command -v sha256sum),sha256sum,shasum -a 256) lanner-* >SHA256SUMS

test-dist: all dist
	@$(DIST_PYTHON) -m pytest ports/tests/test_archive.py $(if $(ON_WINDOWS),,ports/tests/test_wheel.py)

# Cross builds, from x86-64 Debian or Ubuntu. Their tests need its wine and qemu-user.
windows:
	@$(MAKE) --no-print-directory PRESET=windows dist

test-windows: export WINEPREFIX := $(ENV)/windows/wine
test-windows: export WINEDEBUG := -all
test-windows: all windows
	@wineboot --init 2>/dev/null || { echo "Wine did not start: apt-get install wine wine64"; exit 1; }
	@WINEPATH=$(ENV)/windows/libraries/Library/bin $(MAKE) --no-print-directory PRESET=windows test-unit
	@$(DIST_PYTHON) -m pytest --wine ports/tests/test_archive.py ports/tests/test_wine.py

macos:
	@$(MAKE) --no-print-directory PRESET=macos target T="lanner launcher"

arm:
	@$(MAKE) --no-print-directory PRESET=arm all

test-arm: all $(DIST_ENV)
	@$(MAKE) --no-print-directory PRESET=arm target T="lanner backends_test"
	@$(DIST_PYTHON) -m pytest ports/tests/test_qemu.py

# The Python tests mostly use one core, so the sanitizers' build takes the rest.
test: lint test-unit
	@$(MAKE) --no-print-directory -j2 test-python test-sanitize

test-unit: $(BUILD)/build.ninja
	@cmake --build $(BUILD) -j $(JOBS) --target unit_tests
	@ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error

test-python: $(BUILD)/build.ninja $(ORACLES) $(PROXY_ENV)
	@cmake --build $(BUILD) -j $(JOBS)
	@$(PYTHON) -m pytest -m "not long"

test-sanitize:
	@nice $(MAKE) --no-print-directory PRESET=sanitize test-unit
	@nice $(MAKE) --no-print-directory PRESET=sanitize run-fuzzers LENGTH="--runs 600"

# make fuzz FUZZERS="gguf jinja" FUZZ_SECONDS=60 narrows it.
fuzz:
	@$(MAKE) --no-print-directory PRESET=fuzz run-fuzzers LENGTH="--seconds $(FUZZ_SECONDS)"

run-fuzzers: $(ORACLES)
	@$(MAKE) --no-print-directory target T="$(or $(FUZZERS:%=%_fuzzer),fuzzers)"
	@PYTHONPATH=tests $(PYTHON) -m fuzz.run $(BUILD) $(FUZZERS) $(LENGTH)

# The server's long tests run a second time, under ThreadSanitizer.
test-long: $(BUILD)/build.ninja $(ORACLES)
	@cmake --build $(BUILD) -j $(JOBS)
	@$(PYTHON) -m pytest -m long
	@$(MAKE) --no-print-directory test-arm
	@$(MAKE) --no-print-directory PRESET=thread all
	@LANNER_BIN_DIR=$(CURDIR)/build/thread/bin $(PYTHON) -m pytest -m long tests/server

# FILES limits either command to some files or folders.
lint: $(BUILD)/build.ninja $(ORACLES)
	@cmake --build $(BUILD) --target build.ninja  # files may have come or gone
	@$(PYTHON) tools/lint.py --build $(BUILD) --jobs $(JOBS) $(FILES)

format: $(ORACLES)
	@$(PYTHON) tools/lint.py --format $(FILES)

clean:
	rm -rf build dist

$(BUILD)/build.ninja: $(BUILD_ENV) $(PORT_ENV) CMakePresets.json
	@cmake --preset $(PRESET) --log-level=NOTICE $(CMAKE_OPTIONS)
	@touch $@

$(BUILD_ENV):
	@tools/make_env.sh $(ENV)/build environment.yml
	@touch $@

$(PORT_ENV): $(BUILD_ENV)
	@ports/make_port.sh $(PORT)
	@touch $@

$(DIST_ENV):
	@tools/make_env.sh $(ENV)/dist ports/environment.yml
	@touch $@

$(TEST_ENV):
	@tools/make_env.sh $(ENV)/test tests/environment.yml
	@touch $@

$(PROXY_ENV):
	@tools/make_env.sh $(ENV)/proxy tests/deploy/environment.yml
	@touch $@

$(ORACLES): $(TEST_ENV)
	@$(PYTHON) -m pip install --quiet --root-user-action ignore -r tests/requirements.txt
	@$(PYTHON) -m pip install --quiet --root-user-action ignore --no-deps -r tests/models/drafters/requirements.txt
	@touch $@
