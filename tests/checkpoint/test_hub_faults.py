"""The commands against a mock hub that is busy, has changed, or has files that do not serve."""

import base64
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from checkpoint.conftest import Driver
from checkpoint.mock_hub import REPOSITORY
from checkpoint.model_writers import write_gguf
from safetensors.numpy import save
from toy_model import toy_weights

WEIGHTS = "model.safetensors"
OLD, NEW = "1" * 40, "2" * 40
LISTING = ("GET", "revision/main", False)


@pytest.fixture
def hub(hub, toy):
    hub.publish(toy)
    return hub


@pytest.fixture
def cli(lanner, hub, tmp_path):
    return Driver(lanner, tmp_path, hub)


@pytest.fixture
def pull(cli):
    return lambda tag="", **env: Path(cli.run("pull", REPOSITORY + tag, **env).strip())


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hf" / "hub"


@pytest.fixture
def publish_gguf(hub, cli, toy, tmp_path):
    def publish():
        cli.run("quantize", toy, tmp_path / "m.gguf", "--to", "q8_0")
        hub.files = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}

    return publish


def generate(cli):
    return cli.run("run", REPOSITORY, "hi", "--max-tokens", 2, "--temperature", 0, "--json")


def update_weights(hub, **changes):
    weights = toy_weights(scale=0.1) | changes
    hub.commit = NEW
    hub.files[WEIGHTS] = save(
        {name: values for name, values in weights.items() if values is not None}
    )


def test_an_update_names_the_new_revision(hub, cli, pull):
    pull()
    assert "revision" not in cli.log
    update_weights(hub)
    assert (pull() / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert f"to revision {NEW}" in cli.log and "warning" not in cli.log
    assert pull(HF_HUB_OFFLINE="1").name == NEW


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("forbidden", "403"),
        ("busy", "429"),
        ("garbled", "SHA-256"),
        ("unwritable", "snapshots"),
        ("family", "mamba"),
        ("tokenizer", "tokenizer"),
        ("tensor", "cannot be run"),
        ("template", "include"),
        ("filter", "groupby"),
    ],
)
def test_an_update_that_fails_leaves_the_cached_copy(fault, reason, hub, cli, pull):
    snapshot = pull()
    update_weights(hub, **({"model.norm.weight": None} if fault == "tensor" else {}))
    if fault in ("forbidden", "busy"):
        hub.refuse_once["GET", WEIGHTS, True] = (int(reason), {"Retry-After": 100})
    elif fault == "garbled":
        hub.garble = lambda data: data[:-1] + b"!"
    elif fault == "unwritable":
        snapshot.with_name(NEW).write_text("a file, where a folder must go")
    elif fault == "family":
        hub.files["config.json"] = hub.files["config.json"].replace(b"llama", b"mamba")
    elif fault == "tokenizer":
        hub.files["tokenizer.json"] = b'{"model": {"type": "Unheard"}}'
    elif fault in ("template", "filter"):
        broken = {"template": b"{% include 'a' %}", "filter": b"{{ messages | groupby('role') }}"}
        hub.files["chat_template.jinja"] = broken[fault]
    assert json.loads(generate(cli))
    (warning,) = (line for line in cli.log.splitlines() if "using the cached copy" in line)
    assert warning.startswith("warning: ") and OLD in warning and reason in warning
    assert pull(HF_HUB_OFFLINE="1") == snapshot


def test_tokenize_does_not_make_a_broken_revision_the_current_one(hub, cli, pull):
    snapshot = pull()
    update_weights(hub, **{"model.norm.weight": None})
    assert pull() == snapshot
    cli.run("tokenize", REPOSITORY, "a")
    assert pull() == snapshot and len(hub.downloads()) == 2


@pytest.mark.parametrize(
    "request_key, refusal, pause",
    [
        (LISTING, (429, {"Retry-After": 2}), 2),
        (("HEAD", "config.json", False), (429, {"RateLimit": '"api";r=0;t=2'}), 2),
        (("GET", WEIGHTS, True), (429, {}), 1),
        (LISTING, (503, {}), 1),
    ],
)
def test_a_busy_hub_is_asked_again(request_key, refusal, pause, hub, cli, pull):
    hub.refuse_once[request_key] = refusal
    assert (pull() / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert f"{refusal[0]}; trying again in {pause} s" in cli.log


def test_too_long_a_wait_is_an_error(hub, cli):
    hub.refusal = (429, {"Retry-After": 4000})
    assert "a wait of 4000 s" in cli.error("pull", REPOSITORY)
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    "name, damage",
    [
        (WEIGHTS, lambda data: data[:-1]),
        (WEIGHTS, lambda data: b""),
        (WEIGHTS, lambda data: data[:-1] + b"!"),
        ("config.json", lambda data: data[:20]),
        ("tokenizer.json", lambda data: data[:20]),
        ("tokenizer_config.json", lambda data: data + b"?"),
    ],
)
@pytest.mark.parametrize("linked", [True, False])
def test_pull_repairs_a_cached_file(name, damage, linked, hub, cli, pull):
    path = pull() / name
    if not linked:
        path.resolve().replace(path)
    path.write_bytes(damage(hub.files[name]))
    hub.requests.clear()
    assert (pull() / name).read_bytes() == hub.files[name]
    assert f"{name} is not as it was published" in cli.log
    assert {request.name for request in hub.requests if request.method == "GET"} == {
        LISTING[1],
        name,
    }


@pytest.mark.parametrize("name", [WEIGHTS, "m.gguf"])
def test_truncated_weights_are_no_whole_copy(name, hub, cli, pull, publish_gguf):
    if name != WEIGHTS:
        publish_gguf()
    path = pull() / name if name == WEIGHTS else pull()
    answer = json.loads(generate(cli))["text"]
    os.truncate(path, path.stat().st_size // 2)
    error = cli.error("pull", REPOSITORY, HF_HUB_OFFLINE="1")
    assert "no whole copy" in error and name in error
    assert json.loads(generate(cli))["text"] == answer


def test_a_repair_that_fails_is_an_error(hub, cli, pull):
    (pull() / "tokenizer.json").write_text("{")
    hub.refuse_once["GET", "tokenizer.json", False] = (403, {})
    assert "403" in cli.error("pull", REPOSITORY)


def test_tokenize_leaves_a_cache_that_huggingface_hub_accepts(cli, cache, publish_gguf):
    publish_gguf()
    assert cli.run("tokenize", REPOSITORY, "a") == "97\n"
    assert not huggingface_hub.scan_cache_dir(cache).warnings


def test_so_does_a_refused_download(hub, cli, cache, tmp_path):
    hub.files = {"m.gguf": write_gguf(tmp_path / "m.gguf", architecture="mamba").read_bytes()}
    assert "mamba" in cli.error("pull", REPOSITORY)
    assert not huggingface_hub.scan_cache_dir(cache).warnings


def test_a_drafter_is_not_taken_for_the_model(hub, cli, pull, tmp_path):
    model, data = "wren-9b-instruct-Q8_0.gguf", write_gguf(tmp_path / "m.gguf").read_bytes()
    drafters = [f"{kind}-wren-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "a/DSpark")]
    hub.files = {name: data + name.encode() for name in [model, *drafters, "mtp-wren-F16.gguf"]}
    assert pull().name == pull(":Q8_0").name == model
    assert "no F16 file" in cli.error("pull", REPOSITORY + ":F16")
    assert pull(":mtp-wren-Q8_0").name == drafters[0]
    for name in ("wren-Q8_0-MTP.gguf", "wren_mtp_Q8_0.gguf", "mtp.w-Q8_0.gguf", "MTP/w-F16.gguf"):
        hub.files[name] = data
    assert pull(":Q8_0").name == model
    assert "no F16 file" in cli.error("pull", REPOSITORY + ":F16")
    assert pull(":MTP/w-F16").name == "w-F16.gguf"


@pytest.mark.parametrize(
    "name, content", [("tekken.json", b"{}"), ("tokenizer.model", b""), ("tokenizer.json", b"{}")]
)
def test_a_tokenizer_that_cannot_be_read_is_refused_before_the_weights(name, content, hub, cli):
    del hub.files["tokenizer.json"]
    hub.files[name] = content
    assert name in cli.error("pull", REPOSITORY)
    assert not hub.downloads()


@pytest.fixture
def huge(hub, cache):
    """The weights come after 60 GB that are downloaded already, as a hole in a file."""
    hub.padding = 60 * 10**9
    partial = cache / "models--owner--model" / "blobs" / "unhashed.incomplete"
    partial.parent.mkdir(parents=True)
    partial.touch()
    os.truncate(partial, hub.padding)
    yield partial
    shutil.rmtree(cache)


def test_a_file_over_50_gb_is_asked_for_in_closed_ranges(hub, pull, huge):
    with (pull() / WEIGHTS).open("rb") as file:
        file.seek(hub.padding)
        assert file.read() == hub.files[WEIGHTS]


@pytest.mark.parametrize("status", [400, 416])
def test_or_else_the_error_says_why_not(status, hub, cli, huge):
    hub.refuse_once["GET", WEIGHTS, True] = (status, {})
    assert "over 50 GB" in cli.error("pull", REPOSITORY)
    assert huge.stat().st_size == hub.padding


def with_login(hub, login):
    return hub.url.replace("//", f"//{login}@")


def test_the_endpoints_login_goes_to_the_hub_alone(hub, pull):
    pull(HF_ENDPOINT=with_login(hub, "me:se%2Fcr@et"))
    seen = {(request.to_storage, request.authorization) for request in hub.requests}
    assert seen == {(False, "Basic " + base64.b64encode(b"me:se/cr@et").decode()), (True, None)}


@pytest.mark.parametrize(
    "login", ["me:secret", "secret", "me:a@secret", "me:1/secret", "me:#secret"]
)
def test_the_endpoints_password_is_never_printed(login, hub, cli, pull):
    def output_of(repository):
        process = cli.start("pull", repository, HF_ENDPOINT=with_login(hub, login))
        return "".join(process.communicate())

    pull()
    gated, busy = {"X-Error-Code": "GatedRepo"}, {"Retry-After": 4000}
    for hub.refusal in [
        (401, {}),
        (403, gated),
        (403, {}),
        (418, {}),
        (429, busy),
        (200, {}, b"<"),
    ]:
        for output in (output_of(REPOSITORY), output_of("owner/other")):
            assert ("error: " in output or "warning: " in output) and "secret" not in output


def test_nor_is_a_proxys(hub, cli):
    proxy = with_login(hub, "me:secret").replace("http:", "unheard:")
    error = cli.error("pull", REPOSITORY, http_proxy=proxy, no_proxy="", NO_PROXY="")
    assert "proxy" in error and "secret" not in error


@pytest.mark.parametrize("value, sent", [("1", None), ("TRUE", None), ("0", "Bearer secret")])
def test_the_token_can_be_withheld(value, sent, hub, pull):
    pull(HF_TOKEN="secret", HF_HUB_DISABLE_IMPLICIT_TOKEN=value)
    assert {request.authorization for request in hub.requests if not request.to_storage} == {sent}
