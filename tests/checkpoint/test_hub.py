"""Downloads, against a local mock of the hub."""

import hashlib
import json
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from checkpoint.mock_hub import REPOSITORY
from checkpoint.model_writers import (
    EMBEDDING,
    normal,
    random_blocks,
    write_folder,
    write_gguf,
    write_shards,
)
from filelock import FileLock
from gguf import GGMLQuantizationType as Type

WEIGHTS = "model.safetensors"
HALF = 500_000  # of the weights' bytes, roughly


@pytest.fixture
def hub(hub, driver, tmp_path):
    hub.publish(write_folder(tmp_path / "source", {EMBEDDING: normal(1000, 256)}))
    driver.environment |= {"HF_ENDPOINT": hub.url + "/", "HF_HUB_OFFLINE": "0"}
    return hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hf" / "hub"


@pytest.fixture
def pull(driver):
    return lambda tag="", *text, **env: Path(driver.run("locate", REPOSITORY + tag, *text, **env))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_fetches_only_what_the_model_needs(hub, pull, tmp_path):
    shards = {"a.safetensors": {EMBEDDING: normal(8, 256)}, "b.safetensors": {"x": normal(2)}}
    hub.publish(write_shards(write_folder(tmp_path / "sharded"), shards))
    needed = hub.files | {"chat_template.jinja": b"{{ 1 }}", "generation_config.json": b"{}"}
    hub.files = needed | {"consolidated.safetensors": b"?", "onnx/model.onnx": b"?", "m.gguf": b"?"}
    assert contents(pull()) == needed
    hub.requests.clear()
    assert contents(pull()) == needed
    assert len(hub.requests) == 1


def test_fetches_an_embedders_settings(hub, pull):
    modules = [{"type": "Pooling", "path": "1_Pooling"}]
    settings = {
        "modules.json": json.dumps(modules).encode(),
        "1_Pooling/config.json": b'{"pooling_mode": "lasttoken"}',
        "sentence_bert_config.json": b"{}",
        "config_sentence_transformers.json": b"{}",
    }
    hub.files |= settings
    snapshot = pull()
    assert {name: (snapshot / name).read_bytes() for name in settings} == settings


def test_huggingface_hub_reads_our_cache(hub, pull, cache):
    snapshot = pull()
    found = huggingface_hub.hf_hub_download(
        REPOSITORY, WEIGHTS, cache_dir=cache, local_files_only=True
    )
    assert Path(found) == snapshot / WEIGHTS
    report = huggingface_hub.scan_cache_dir(cache)
    assert not report.warnings
    assert report.size_on_disk == sum(map(len, hub.files.values()))


def test_we_read_huggingface_hubs_cache(hub, pull, cache):
    for name in hub.files:
        huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=cache, endpoint=hub.url, token=False
        )
    hub.requests.clear()
    assert contents(pull(HF_HUB_OFFLINE="1")) == hub.files
    assert not hub.requests
    hub.commit = "2" * 40
    assert pull().name == hub.commit
    assert not hub.downloads()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def kill_halfway(hub, driver, cache):
    hub.bytes_per_answer = HALF
    hub.flowing.clear()
    process = driver.start("locate", REPOSITORY)
    digest = hashlib.sha256(hub.files[WEIGHTS]).hexdigest()
    partial = cache / "models--owner--model" / "blobs" / f"{digest}.incomplete"
    wait_until(lambda: partial.exists() and partial.stat().st_size == HALF)
    process.kill()
    process.communicate()
    hub.bytes_per_answer = None
    hub.flowing.set()
    hub.requests.clear()
    return partial


@pytest.mark.parametrize("honours_range", [True, False])
def test_resumes_after_being_killed(honours_range, hub, driver, pull, cache):
    kill_halfway(hub, driver, cache)
    assert "no whole copy" in driver.error("locate", REPOSITORY, HF_HUB_OFFLINE="1")
    hub.honours_range = honours_range
    assert contents(pull()) == hub.files
    assert [request.range for request in hub.downloads()] == [f"bytes={HALF}-"]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("room", [10, HALF])
def test_a_full_disk_leaves_no_model_and_the_next_pull_completes(room, killed, hub, driver, pull):
    driver.overfill("locate", REPOSITORY, room=room, killed=killed)
    assert "no whole copy" in driver.error("locate", REPOSITORY, HF_HUB_OFFLINE="1")
    assert contents(pull()) == hub.files


def test_pulls_that_start_together_download_once(hub, driver):
    for process in [driver.start("locate", REPOSITORY) for _ in range(4)]:
        assert contents(Path(process.communicate()[0])) == hub.files
    assert len(hub.downloads()) == 1


def test_starts_over_if_the_earlier_part_was_damaged(hub, driver, pull, cache):
    kill_halfway(hub, driver, cache).write_bytes(bytes(HALF))
    assert contents(pull()) == hub.files


def test_carries_on_through_dropped_connections(hub, pull):
    hub.bytes_per_answer = 200_000
    assert contents(pull()) == hub.files
    assert len(hub.downloads()) == 6


def test_a_wrong_checksum_leaves_nothing(hub, driver, cache):
    hub.garble = lambda data: data[:-1] + b"?"
    assert "SHA-256" in driver.error("locate", REPOSITORY)
    assert not [file for file in cache.rglob("*") if file.stat().st_size > HALF]


def test_waits_for_huggingface_hubs_lock(hub, driver, cache):
    digest = hashlib.sha256(hub.files[WEIGHTS]).hexdigest()
    with FileLock(cache / ".locks" / "models--owner--model" / f"{digest}.lock"):
        processes = [driver.start("locate", REPOSITORY) for _ in range(2)]
        for process in processes:
            assert any(WEIGHTS in line and "Waiting" in line for line in process.stderr)
        assert not hub.downloads()
    for process in processes:
        assert contents(Path(process.communicate()[0])) == hub.files
    assert len(hub.downloads()) == 1


def test_the_token_stays_with_the_hub(hub, pull):
    pull(HF_TOKEN="secret\n")
    seen = {(request.to_storage, request.authorization) for request in hub.requests}
    assert seen == {(False, "Bearer secret"), (True, None)}


def test_saved_token_and_cache_variable(hub, pull, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text("saved\r\n")
    assert pull(HF_HUB_CACHE=str(tmp_path / "other")).is_relative_to(tmp_path / "other")
    assert hub.requests[0].authorization == "Bearer saved"


def test_without_a_network_the_cache_serves(hub, driver, pull):
    snapshot = pull()
    hub.commit = "2" * 40
    pull("", "text")  # the newest snapshot now has no weights
    hub.stop()
    assert pull() == snapshot
    assert "using the cached copy" in driver.log
    assert f"cannot reach {hub.url}" in driver.error("locate", "owner/other")


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, {}), "was not found"),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated: accept its terms"),
        ((503, {}), "HTTP status 503"),
        ((200, {}, b"<html>"), "is not valid JSON"),
    ],
)
def test_refusals(refusal, message, hub, driver):
    hub.refusal = refusal
    error = driver.error("locate", REPOSITORY)
    assert REPOSITORY in error and message in error


@pytest.mark.parametrize("model", ["missing", "models/missing.gguf", "../a/b", "a/b/c"])
def test_a_mistyped_path_asks_no_server(model, hub, driver):
    assert f"{model}: no such file or folder" in driver.error("locate", model)
    assert not hub.requests


@pytest.mark.parametrize("field", ["commit", "etag"])
def test_the_server_cannot_name_a_path(field, hub, driver, tmp_path):
    setattr(hub, field, "../../../../escaped")
    driver.error("locate", REPOSITORY)
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize("folder", ["../../../../..", "a/../../../../../..", "ABSOLUTE"])
@pytest.mark.parametrize("kind", ["gguf", "safetensors", "indexed.safetensors"])
def test_a_file_name_cannot_leave_the_cache(folder, kind, hub, driver, tmp_path):
    name = f"{folder.replace('ABSOLUTE', str(tmp_path))}/escaped.{kind}"
    hub.files[name] = hub.files.pop(WEIGHTS)
    if kind.startswith("indexed"):
        hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": {"x": name}}).encode()
    driver.error("locate", REPOSITORY)
    assert not any("escaped" in request.name for request in hub.requests)
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize(
    ("config", "name"),
    [({"model_type": "mamba"}, "mamba")]
    + [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3-bit GPTQ"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights(config, name, hub, driver, pull, tmp_path):
    hub.publish(write_folder(tmp_path / "foreign", **config))
    assert name in driver.error("locate", REPOSITORY)
    assert (pull("", "text") / "tokenizer.json").exists()
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("groups", "message"), [(0, "scales, which is missing"), (3, "implies [2, 4096]"), (2, None)]
)
def test_scales_are_checked_by_the_shards_headers(
    groups, message, hub, driver, pull, cache, tmp_path
):
    up = "model.layers.0.mlp.up_proj"
    first = {f"{up}.qweight": np.ones((256, 512), "i4"), f"{up}.qzeros": np.ones((2, 512), "i4")}
    second = {EMBEDDING: normal(1000, 256), f"{up}.scales": normal(groups, 4096)}
    folder = write_shards(
        write_folder(tmp_path / "awq"), {"a.safetensors": first, "b.safetensors": second}
    )
    (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128}')
    hub.publish(folder)
    if message:
        assert message in driver.error("locate", REPOSITORY)
        assert sum(f.stat().st_size for f in cache.rglob("*") if f.is_file()) < 10_000
    else:
        assert contents(pull()) == hub.files


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"architecture": "mamba"}, "mamba"),
        ({"tensors": {"x": (random_blocks(Type.Q8_K, rows=2000), Type.Q8_K)}}, "Q8_K"),
    ],
)
def test_a_gguf_is_refused_by_its_header(options, name, hub, driver, cache, tmp_path):
    options = {"tensors": {"x": normal(200, 256)}} | options
    hub.files = {"m.gguf": write_gguf(tmp_path / "m.gguf", **options).read_bytes()}
    hub.bytes_per_answer = 100_000
    assert name in driver.error("locate", REPOSITORY)
    assert len(hub.downloads()) == 1
    assert not list(cache.rglob("blobs/*"))


def test_a_ggufs_tokenizer_needs_only_its_header(hub, driver, pull, tmp_path):
    whole = write_gguf(tmp_path / "m.gguf", {"x": normal(4000, 256)}).read_bytes()
    hub.files = {"m.gguf": whole}
    header = pull("", "text")
    assert whole.startswith(header.read_bytes()) and header.stat().st_size < len(whole) / 4
    assert pull("", "text", HF_HUB_OFFLINE="1") == header
    assert "no whole copy" in driver.error("locate", REPOSITORY, HF_HUB_OFFLINE="1")
    assert pull().read_bytes() == whole


def test_a_gguf_brings_its_tower(hub, pull, tmp_path):
    data = write_gguf(tmp_path / "m.gguf").read_bytes()
    names = ["m-Q4_K_M.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]
    hub.files = {name: data + name.encode() for name in names}
    path = pull()
    assert sorted(file.name for file in path.parent.iterdir()) == [names[0], names[2]]
    path.with_name(names[2]).unlink()
    assert pull(HF_HUB_OFFLINE="1") == path
    assert pull().with_name(names[2]).exists()


def test_choosing_a_gguf(hub, driver, pull, tmp_path):
    parts = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    names = ["mmproj-Q4_K_M.gguf", "model-a-Q4_K_M.gguf", "model-a-UD-Q4_K_M.gguf", *parts]
    names += ["m.BF16.gguf", "model.f16.gguf", "m-Q6_K_L.gguf"]
    data = write_gguf(tmp_path / "m.gguf").read_bytes()
    hub.files = {"config.json": b"{}"} | {name: data + name.encode() for name in names}
    for tag, name in {"": names[1], ":F16": "model.f16.gguf", ":q8_0": parts[0]}.items():
        assert pull(tag).read_bytes() == hub.files[name]
        assert pull(tag, HF_HUB_OFFLINE="1").read_bytes() == hub.files[name]
    assert [request.name for request in hub.downloads()] == [
        names[1],
        names[0],
        "model.f16.gguf",
        *parts,
    ]
    error = driver.error("locate", REPOSITORY + ":Q6_K")
    assert "no Q6_K file" in error and "m-Q6_K_L.gguf" in error and "mmproj" not in error
