"""The Vulkan backend with no GPU: the op suite on lavapipe, and the shaders as Metal."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SHADERS = Path(__file__).parents[2] / "src/backends/vulkan/shaders"

# lavapipe takes a second or more to compile a pipeline, so `make test` runs a part of the suite:
# every shader at each subgroup size, and at 8, every format and every kind of attention and cache.
EVERY_SHADER = (
    "norm_*:activate_*:combine:pick_rows:rope_*:embed_q4_k:linear_*s_q4_k:linear_residual_q4_k:"
    "linear_large_q4_k_80x*:experts_q4_k:attend_all_variants_kv_f16:attend_long_window:"
    "sample_*_1003:last_sampled_*"
)
PRODUCTS = "embed_*:linear_*:experts_*-*large*:experts_8_of_128"
ATTENTION = (
    "attend_plain_kv_*:attend_window*_f16:attend_window_of_1:attend_softcap_kv_f16:"
    "attend_mask_kv_f16:attend_mask_picked:attend_bidirectional_variants:attend_donor_kv_f16:"
    "attend_bidirectional_kv_f16:attend_picked_kv_f16:attend_head_25_13_kv_q8"
)
SAME_BITS = "linear_q4_k:linear_bf16:experts_4_of_32:attend_all_variants_kv_f16:last_sampled_random"
# Lanes, backend and cases; the longest first.
RUNS = [
    (8, "vulkan", PRODUCTS),
    (8, "vulkan", f"{EVERY_SHADER}:{ATTENTION}"),
    (16, "vulkan_plain", f"{EVERY_SHADER}:linear_bf16:attend_head_512_512_kv_f16"),
    (4, "vulkan", EVERY_SHADER),
    (8, "vulkan_deterministic", SAME_BITS),
]


def run_suite(bin_dir, folder, lanes, backend, cases):
    report = folder / f"{lanes}-{backend}-{len(cases)}.json"
    wanted = ":".join(f"{backend}.{case}" for case in cases.split(":"))
    done = subprocess.run(
        [bin_dir / "backends_test", f"--gtest_filter={wanted}", f"--gtest_output=json:{report}"],
        env=os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]
    assert json.loads(report.read_text())["tests"] >= len(cases.split(":"))


@pytest.mark.usefixtures("lavapipe")
def test_op_suite(bin_dir, tmp_path):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda run: run_suite(bin_dir, tmp_path, *run), RUNS))


@pytest.mark.long
@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize(("lanes", "backend"), sorted({run[:2] for run in RUNS}))
def test_whole_op_suite(lanes, backend, bin_dir, tmp_path):
    run_suite(bin_dir, tmp_path, lanes, backend, "*")


@pytest.fixture
def inspect(lanner, toy):
    def run(device, **variables):
        line = [lanner, "inspect", toy, "--device", device]
        return subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_subgroups_have_the_size_that_the_suite_asks_for(lanes, inspect):
    described = inspect("vulkan", LP_NATIVE_VECTOR_WIDTH=str(32 * lanes)).stdout
    assert f"subgroups of {lanes}," in described
    assert ("cooperative matrices" in described) == (lanes == 8)


@pytest.mark.usefixtures("lavapipe")
def test_a_report_from_the_layer_would_show(bin_dir, monkeypatch):
    """Asked for advice too, it has some to give."""
    monkeypatch.setenv("VK_LAYER_VALIDATE_BEST_PRACTICES", "1")
    monkeypatch.setenv("VK_LAYER_REPORT_FLAGS", "error,warn,perf")
    line = [bin_dir / "backends_test", "--gtest_filter=vulkan.combine"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode != 0 and "BestPractices" in done.stdout + done.stderr


@pytest.mark.usefixtures("lavapipe")
def test_auto_passes_over_an_emulated_device(inspect):
    done = inspect("auto")
    assert done.returncode == 0 and "llvmpipe" not in done.stdout


@pytest.mark.usefixtures("lavapipe")
def test_an_absent_device_is_explained(inspect, tmp_path):
    assert "there is no vulkan:1" in inspect("vulkan:1").stderr
    no_driver = {"VK_DRIVER_FILES": str(tmp_path / "none.json")}
    assert "no Vulkan driver is installed" in inspect("vulkan", **no_driver).stderr
    assert inspect("auto", **no_driver).returncode == 0


@pytest.mark.usefixtures("lavapipe")
def test_a_damaged_pipeline_cache_is_replaced(bin_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run():
        subprocess.run([bin_dir / "backends_test", "--gtest_filter=vulkan.combine"], check=True)

    run()
    (cache,) = (tmp_path / "cache/lanner").iterdir()
    whole = cache.read_bytes()
    cache.write_bytes(whole[:-5])
    run()
    assert cache.read_bytes() == whole


@pytest.fixture(scope="session")
def spirv_cross():
    """conda-forge has none, so Debian's is unpacked into the test environment, without root."""
    folder = Path(sys.prefix) / "spirv-cross"
    program = Path(shutil.which("spirv-cross") or folder / "usr/bin/spirv-cross")
    if not program.exists():
        if not shutil.which("apt-get"):
            pytest.skip("spirv-cross is not installed, and there is no apt-get to fetch it")
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", "spirv-cross"], cwd=folder, check=True)
        subprocess.run(["dpkg", "-x", next(folder.glob("*.deb")), folder], check=True)
    return program


# attend_tiles has no plain form: without cooperative matrices, attend_rows takes every row.
@pytest.mark.parametrize(
    "name", sorted({s.stem for s in SHADERS.glob("*.comp")} - {"attend_tiles"})
)
def test_plain_shader_translates_to_metal(name, spirv_cross, bin_dir, tmp_path):
    listing = (bin_dir.parent / f"src/backends/vulkan/{name}.words").read_text()
    words = [int(word, 16) for word in re.findall(r"0x\w+", listing)]
    (tmp_path / "shader.spv").write_bytes(struct.pack(f"<{len(words)}I", *words))
    line = [spirv_cross, "--msl", "--msl-version", "20300", tmp_path / "shader.spv"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kernel void main0" in done.stdout
