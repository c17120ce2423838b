"""Adapters as the server's clients, and Python, choose them."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoint.mock_hub import REPOSITORY, MockHub
from lanner import LLM, InvalidRequest
from server.live_server import HI, LiveServer, wait_for
from toy_model import toy_weights, write_toy_adapter, write_toy_model

ON_CPU = ["--device", "cpu", "--threads", 1, "--context", 512]
PROMPT = "a prompt that fills more than two pages of the cache, on the CPU at least" * 2


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    ranks = {"sql": 4, "law": 20}
    return {n: write_toy_adapter(tmp_path_factory.mktemp(n), rank) for n, rank in ranks.items()}


def named(adapters):
    return [word for name, path in adapters.items() for word in ("--lora", f"{name}={path}")]


def ask(server, model):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    reply = server.json("/v1/completions", body | {"ignore_eos": True})
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


@pytest.fixture(scope="module")
def alone(toy, adapters):
    """What the model gives with each adapter as its only one, and with none."""
    answers = {}
    for name, path in {**adapters, "base": None}.items():
        with LLM(toy, device="cpu", threads=1, lora=path) as llm:
            output = llm.generate(PROMPT, max_tokens=8, temperature=0, logprobs=1, ignore_eos=True)
        answers[name] = pytest.approx([token.logprob for token in output.logprobs], rel=1e-7)
    assert answers["sql"].expected != answers["base"] != answers["law"].expected
    return answers


@pytest.fixture(scope="module")
def server(lanner, toy, adapters):
    options = [*ON_CPU, *named(adapters), "--alias", "gpt-*=law"]
    with LiveServer(lanner, f"base={toy}", *options) as server:
        yield server


def test_a_request_picks_one_and_shares_no_page_with_another(server, alone):
    assert [ask(server, name) for name in alone] == [(answer, 0) for answer in alone.values()]
    names = {"sql": "sql", "law:latest": "law", "gpt-4o": "law", "base": "base", "any": "base"}
    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(lambda name: ask(server, name), [*names] * 2))
    assert answers == [(alone[name], 128) for name in names.values()] * 2
    wait_for(lambda: " adapter=sql" in server.log)


def test_each_client_lists_them_and_is_answered_in_their_name(server):
    listed = server.openai.models.list().data
    assert [(m.id, m.parent) for m in listed] == [("base", None), ("sql", "base"), ("law", "base")]
    assert server.openai.models.retrieve("sql").id == "sql"
    assert [model.model for model in server.ollama.list().models] == ["base", "sql", "law"]
    assert server.ollama.show("law").details.parent_model == "base"
    assert server.loaded() == {"base"}

    def texts(model):
        chat = server.openai.chat.completions.create(
            model=model, messages=HI, max_tokens=6, temperature=0
        )
        ollama = server.ollama.chat(model, HI, options={"num_predict": 6, "temperature": 0})
        body = {"model": model, "messages": HI, "max_tokens": 6, "temperature": 0}
        message = server.json("/v1/messages", body)
        assert chat.model == ollama.model == message["model"] == model
        return {
            chat.choices[0].message.content,
            ollama.message.content,
            message["content"][0]["text"],
        }

    assert len(texts("sql")) == 1 and texts("sql") != texts("base")


def test_among_several_models_each_goes_to_the_one_that_it_fits(
    lanner, toy, adapters, alone, tmp_path
):
    weights = {name: w for name, w in toy_weights().items() if ".1." not in name}
    shallow = write_toy_model(tmp_path / "shallow", weights=weights, num_hidden_layers=1)
    other = write_toy_model(tmp_path / "other", weights=toy_weights(scale=0.1))
    config = tmp_path / "lanner.toml"
    config.write_text(
        f"models = ['shallow={shallow}', 'base={toy}',"
        f" {{name = 'other', model = '{other}', lora = ['own={adapters['law']}']}}]"
    )
    with LiveServer(lanner, "--config", config, *ON_CPU, *named(adapters), "--max-models", 1) as it:
        parents = {model["id"]: model["parent"] for model in it.json("/v1/models")["data"]}
        assert [parents[name] for name in ("sql", "law", "own")] == ["base", "base", "other"]
        assert "fits 2 models, and goes to base" in it.log
        assert ask(it, "own")[0] != alone["law"] and it.loaded() == {"other"}
        assert ask(it, "law")[0] == alone["law"] and it.loaded() == {"base"}
        unknown = it.json("/v1/completions", {"model": "x", "prompt": "a"}, status=404)
        assert "shallow, base, sql, law, other, own" in unknown["error"]["message"]


def test_stored_pages_follow_an_adapters_content(lanner, toy, adapters, alone, tmp_path):
    def restart(**paths):
        with LiveServer(lanner, toy, *ON_CPU, "--kv-disk", tmp_path, *named(paths)) as server:
            return [ask(server, name) for name in [*paths, "base"]]

    mine = shutil.copytree(adapters["sql"], tmp_path / "mine")
    assert restart(a=mine) == [(alone["sql"], 0), (alone["base"], 0)]
    shutil.copytree(adapters["law"], mine, dirs_exist_ok=True)
    again = restart(a=mine, b=adapters["sql"])
    assert again == [(alone["law"], 0), (alone["sql"], 128), (alone["base"], 128)]
    config = json.loads((mine / "adapter_config.json").read_text())
    (mine / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    assert restart(a=mine)[0][1] == 0


def test_python_batches_them(toy, adapters, alone):
    with LLM(toy, device="cpu", lora=[f"{n}={path}" for n, path in adapters.items()]) as llm:
        options = {"max_tokens": 8, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        each = [{"adapter": name} for name in ("sql", "law", "")]
        outputs = llm.generate([PROMPT] * 3, per_prompt=each, **options)
        assert [[t.logprob for t in output.logprobs] for output in outputs] == [*alone.values()]
        for adapter in None, "other":
            with pytest.raises(InvalidRequest, match="the adapters are sql, law"):
                llm.generate(PROMPT, adapter=adapter)


def test_an_id_is_downloaded_at_the_start(lanner, toy, adapters, alone, tmp_path):
    hub = MockHub()
    hub.publish(adapters["sql"])
    env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    options = [toy, *ON_CPU, "--lora", REPOSITORY, "--idle-unload", 100]
    with LiveServer(lanner, *options, env=env) as server:
        hub.requests.clear()
        server.json("/api/generate", {"keep_alive": 0})
        assert not server.loaded()
        assert ask(server, REPOSITORY)[0] == alone["sql"] and not hub.requests
    hub.stop()
    with LiveServer(lanner, *options, env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert ask(server, REPOSITORY)[0] == alone["sql"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("serve --lora SQL", 2, "needs a MODEL"),
        ("serve a=TOY --lora a=SQL", 2, "the name a is taken"),
        ("serve TOY --lora a=SQL --lora a=SQL", 2, "the name a is taken"),
        ("serve a=TOY b=TOY --lora absent", 1, "no such file or folder; an adapter is"),
        ("run TOY hi --lora a=SQL --lora b=SQL", 2, "given twice"),
        ("run TOY hi --lora =SQL", 2, "PATH or NAME=PATH"),
    ],
)
def test_bad_usage(lanner, toy, adapters, line, status, message):
    words = [w.replace("TOY", str(toy)).replace("SQL", str(adapters["sql"])) for w in line.split()]
    done = subprocess.run([lanner, *words], capture_output=True, text=True, timeout=60)
    assert done.returncode == status and message in done.stderr
