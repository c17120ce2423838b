"""The Vulkan backend with no GPU: the op suite on lavapipe, and the shaders as Metal."""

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

# Nearly all of the time goes on compiling pipelines, which cases share only within a process. So
# `make test` takes the other cache types through every case only at 4 lanes.
OTHER_CACHES = "*_kv_f32:*_kv_bf16:*_kv_q8:*_kv_fp8"
ATTENTION = "attend_*:model_*"
SAME_BITS = (
    "causal_conv_3x*:delta_rule_3x*:linear_q4_k:linear_bf16:experts_4_of_32:last_sampled_random:"
    "attend_plain_kv_f16:attend_all_variants_kv_f16:attend_long_head_128:handoff_chain"
)
# Every run decodes every format, in the cases of `embed`. The products of these formats run only
# at 4 lanes, and at 8 for one of each kind that turns into f16 in a way of its own.
RARE_FORMATS = "iq1 iq2 iq3 q1_0 q2_0 tq1 tq2 nvfp4 f8 int4 int8".split()
PRODUCTS = ["linear*", "experts", "embed_tied"]
RARE = ":".join(f"{case}_{name}*" for case in PRODUCTS for name in RARE_FORMATS)
LIKE_OTHERS = "*_w8a8:*_int4_g128:*_int4_row:linear_large_f8*:linear_large_iq3*"
# A crowd takes minutes on an emulated device.
CROWDS = "attend_crowd*"
# The small cases of latents and blocks reach the same shaders.
LARGE_GATHERS = "attend_latent_?0x*:attend_latent_absorbed:attend_blocks_80x4:attend_blocks_2x16"
RUN_ONCE = f"{OTHER_CACHES}:{CROWDS}:{LARGE_GATHERS}"
# Lanes, backend, cases and exceptions; the longest first.
RUNS = [
    (4, "vulkan", "*", f"{LIKE_OTHERS}:{CROWDS}"),
    (16, "vulkan_plain", ATTENTION, RUN_ONCE),
    (16, "vulkan_plain", "*", f"{ATTENTION}:{RARE}"),
    (8, "vulkan", "*", f"{ATTENTION}:{RARE}"),
    (8, "vulkan", ATTENTION, RUN_ONCE),
    (8, "vulkan_deterministic", SAME_BITS, ""),
    (8, "vulkan", "attend_plain_*:attend_head_25_13_*", "*_kv_f16"),
    (8, "vulkan_guesses", "*", ""),
    (8, "vulkan", "linear_f8_g32:linear_int4_g128z:linear_iq3_s", ""),
]


def run_suite(bin_dir, lanes, backend, cases, exceptions=""):
    wanted = ":".join(f"{backend}.{case}" for case in cases.split(":"))
    unwanted = ":".join(f"{backend}.{case}" for case in exceptions.split(":"))
    done = subprocess.run(
        [bin_dir / "backends_test", f"--gtest_filter={wanted}-{unwanted}", "--gtest_brief=1"],
        env=os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]
    passed = int(re.search(r"PASSED +\] (\d+)", done.stdout)[1])
    assert passed >= len(cases.split(":")) and "SKIPPED" not in done.stdout


@pytest.mark.usefixtures("lavapipe")
def test_op_suite(bin_dir):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda run: run_suite(bin_dir, *run), RUNS))


@pytest.mark.long
@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize(
    ("backend", "cases"),
    [("vulkan", OTHER_CACHES), ("vulkan", RARE), ("vulkan_deterministic", "*")],
)
def test_the_rest_of_the_op_suite(backend, cases, bin_dir):
    run_suite(bin_dir, 8, backend, cases)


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


# These need cooperative matrices: attend_plain and multiply_rows take their places.
COOPERATIVE = {"attend_tiles", "multiply_direct", "multiply_slices", "probe_layout"}


@pytest.mark.parametrize("name", sorted({s.stem for s in SHADERS.glob("*.comp")} - COOPERATIVE))
def test_plain_shader_translates_to_metal(name, spirv_cross, bin_dir, tmp_path):
    listing = (bin_dir.parent / f"src/backends/vulkan/{name}.words").read_text()
    words = [int(word, 16) for word in re.findall(r"0x\w+", listing)]
    (tmp_path / "shader.spv").write_bytes(struct.pack(f"<{len(words)}I", *words))
    line = [spirv_cross, "--msl", "--msl-version", "20300", tmp_path / "shader.spv"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kernel void main0" in done.stdout
