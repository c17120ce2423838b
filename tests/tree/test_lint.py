"""The rules of tools/lint.py about the shape of the tree."""

import lint
import pytest


@pytest.mark.parametrize(
    "line", ["bool is_gemma4;", "// As in Qwen3.5", "kGptOss", 'type == "llama"', "useBertPooling"]
)
def test_a_familys_name_belongs_to_models_and_text(line):
    assert list(lint.family_faults("src/engine/engine.cpp", line))
    assert not list(lint.family_faults("src/models/layers.cpp", line))
    assert not list(lint.family_faults("src/text/chat/chat.cpp", line))


@pytest.mark.parametrize(
    "line",
    ["as llama.cpp does", "Ollama", "lanner run openai-community/gpt2", "a Hilbert curve", "GPTQ"],
)
def test_other_names_are_no_familys(line):
    assert not list(lint.family_faults("src/cli/run.cpp", line))


def test_includes_point_up():
    assert list(lint.include_faults("src/checkpoint/config.cpp", '#include "models/family.h"'))
    assert not list(lint.include_faults("src/models/model.cpp", '#include "base/error.h"'))


@pytest.mark.parametrize(
    "line",
    [
        "#include <unistd.h>",
        "std::getenv(name)",
        "#include <sys/mman.h>",
        "#include <windows.h>",
        "#ifdef _WIN32",
        "#if defined(__APPLE__)",
        'read_file("/proc/meminfo")',
    ],
)
def test_only_base_os_calls_the_system(line):
    assert list(lint.system_faults("src/base/log.cpp", line))
    assert not list(lint.system_faults("src/base/os/machine.cpp", line))


def test_gccs_extensions_are_kept_from_nvcc():
    line = "return __builtin_mul_overflow(a, b, &product);"
    assert list(lint.extension_faults("src/base/sizes.h", line))
    assert not list(lint.extension_faults("src/text/jinja/operators.cpp", line))


def test_a_librarys_header_is_not_the_systems():
    assert not list(lint.system_faults("src/hub/http.cpp", "#include <curl/curl.h>"))


@pytest.mark.parametrize(
    ("name", "entries", "faults"), [("engine", 30, 0), ("engine", 31, 1), ("kernels", 31, 0)]
)
def test_a_folders_entries(name, entries, faults, tmp_path):
    for entry in range(entries):
        (tmp_path / name / str(entry)).mkdir(parents=True)
    assert len(list(lint.folder_faults(str(tmp_path / name)))) == faults
