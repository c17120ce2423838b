# Everything is installed inside the checkout, under .env and build; nothing needs root.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PREFIX ?= $(HOME)/.local
PRESET ?= release
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 600
# For a new build folder: CMAKE_OPTIONS=-DLANNER_CUDA=OFF leaves out that backend.
CMAKE_OPTIONS ?=

ENV := $(or $(realpath .env),$(CURDIR)/.env)
# Named after their contents, so that a changed pin reinstalls and a mere checkout does not.
BUILD_ENV := $(ENV)/build/.ready-$(firstword $(shell cksum <environment.yml))
TEST_ENV := $(ENV)/test/.ready-$(firstword $(shell cksum <tests/environment.yml))
ORACLES := $(ENV)/test/.oracles-$(firstword $(shell cat tests/requirements.txt tests/models/drafters/requirements.txt | cksum))
PROXY_ENV := $(ENV)/proxy/.ready-$(firstword $(shell cksum <tests/deploy/environment.yml))
PYTHON := $(ENV)/test/bin/python
BUILD := $(if $(filter release,$(PRESET)),build,build/$(PRESET))

export LANNER_ENV := $(ENV)/build
export PATH := $(ENV)/build/bin:$(PATH)
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: all run install test test-unit test-python test-sanitize test-long lint format target clean
.PHONY: fuzz run-fuzzers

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
	@$(MAKE) --no-print-directory PRESET=thread all
	@LANNER_BIN_DIR=$(CURDIR)/build/thread/bin $(PYTHON) -m pytest -m long tests/server

# FILES limits either command to some files or folders.
lint: $(BUILD)/build.ninja $(ORACLES)
	@$(PYTHON) tools/lint.py --build $(BUILD) --jobs $(JOBS) $(FILES)

format: $(ORACLES)
	@$(PYTHON) tools/lint.py --format $(FILES)

clean:
	rm -rf build

$(BUILD)/build.ninja: $(BUILD_ENV) CMakePresets.json
	@cmake --preset $(PRESET) --log-level=NOTICE $(CMAKE_OPTIONS)
	@touch $@

$(BUILD_ENV):
	@tools/make_env.sh $(ENV)/build environment.yml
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
