"""Random combinations of features, each of which must give the plain run's answers to the last bit.

A seed fixes a combination. To try more of them than the suite does:

    LANNER_COMBINATIONS=500 pytest tests/models/test_combinations.py -k cpu
"""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from models.tiny_adapters import TinyAdapter
from models.tiny_models import make_tokenizer
from models.variants import VARIANTS
from server.live_server import LiveServer

SEEDS = range(int(os.environ.get("LANNER_COMBINATIONS", "24")))
CONTEXT = 256
LETTERS = make_tokenizer().encode("abcdefgh").ids
# Drafts differ in what their cache holds: a recurrent state, a window, or every token.
DRAFTS = [None, "ngram", "ngram", "qwen3_5", "qwen3_5", "mistral_window", "llama", "gpt2"]


def draw_variant(rng):
    """A family and then its variant, with recurrent models a quarter of the time or more."""
    configs = {name: variant.text_config for name, variant in VARIANTS.items()}
    if rng.random() < 0.25:
        configs = {name: one for name, one in configs.items() if "linear_key_head_dim" in one}
    family = rng.choice(sorted({config["model_type"] for config in configs.values()}))
    return rng.choice([name for name, one in configs.items() if one["model_type"] == family])


def first_layer(model, folder):
    """A draft must cost much less than its target, or the engine will not run it."""
    shutil.copytree(model.published, folder)
    config = json.loads((folder / "config.json").read_text())
    config["n_layer" if "n_layer" in config else "num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def draw_requests(rng):
    """Their prompts share starts, and repeat themselves so that n-grams have drafts to make."""
    common = rng.choices(LETTERS, k=150)

    def prompt():
        return common[: rng.choice([0, 40, 70, 150])] + rng.choices(
            LETTERS[:2], k=rng.randint(1, 30)
        )

    def request():
        body = {"prompt": [prompt() for _ in range(rng.choice([1, 1, 3]))], "logprobs": 2}
        body |= {
            "n": rng.choice([1, 1, 3]),
            "max_tokens": rng.randint(8, 70),
            "seed": rng.randrange(99),
        }
        body |= {"temperature": rng.choice([0, 0, 1]), "logit_bias": dict.fromkeys(LETTERS[:2], 30)}
        extras = [
            {"echo": True},
            {"presence_penalty": 1, "repetition_penalty": 1.2},
            {"structured_outputs": {"regex": "([ab]{3}-xy)+"}},
            {"stop": "abba", "min_tokens": 5},
            {"cache_salt": "another"},
        ]
        for extra in extras:
            body |= extra if rng.random() < 0.2 else {}
        return body

    return [request() for _ in range(6)]


@pytest.mark.parametrize("seed", SEEDS)
def test_features_change_no_bit(lanner, command, tiny, device, tmp_path, seed):
    if device == "reference" and seed % 3:
        pytest.skip("the reference backend is slow, and runs every third seed")
    rng = random.Random(seed)
    name = draw_variant(rng)
    model = tiny(name).gguf if VARIANTS[name].gguf and rng.random() < 0.3 else tiny(name).saved

    # These choose the arithmetic, so the plain run has them too.
    base = ["--device", device, "--deterministic", "--context", CONTEXT]
    base += ["--kv-type", rng.choice(["f32", "f16", "bf16", "q8"])]
    base += rng.choice([[], [], ["--quantize", "q8_0"], ["--quantize", "q4_0"]])

    adapters = [f"lora{i}" for i in range(2 * (seed % 5 in (1, 3)))]
    for index, adapter in enumerate(adapters):
        TinyAdapter(tiny(name), tmp_path / adapter, seed=index, r=3 + 15 * index)
        base += ["--lora", f"{adapter}={tmp_path / adapter}"]

    features = ["--threads", rng.choice([1, 2]), "--max-batch", rng.choice([1, 2, 3, 8])]
    features += ["--prefill-chunk", rng.choice([1, 7, 33, 64, 256])]
    features += rng.choice([[], [], ["--no-prefix-cache"]])
    draft = DRAFTS[seed % len(DRAFTS)]  # by turns, so that new families crowd none out
    if draft:
        source = draft if draft == "ngram" else first_layer(tiny(draft), tmp_path / "draft")
        features += ["--draft", source, "--draft-tokens", rng.choice([1, 3, 7])]
    share = rng.choice([None, 0.0, 0.3])
    if share is not None:
        features += ["--kv-memory", tight_memory(command, model, base + features, share)]
    print(name, model, *base, *features)

    requests = [body | {"model": rng.choice(["base", *adapters])} for body in draw_requests(rng)]
    plain_options = ["--threads", 1, "--max-batch", 1, "--no-prefix-cache", "--draft", "none"]
    with LiveServer(lanner, model, *base, *plain_options) as plain:
        expected = [plain.json("/v1/completions", body)["choices"] for body in requests]
    with LiveServer(lanner, model, *base, *features) as server, ThreadPoolExecutor(6) as pool:

        def ask(body):
            return server.json("/v1/completions", body)["choices"]

        # Drafts pay only in a small batch, so two requests go alone. All then meet a used cache.
        assert [ask(body) for body in requests[:2]] == expected[:2]
        assert list(pool.map(ask, requests)) == expected
        server.wait_until_idle()


def tight_memory(command, model, options, share):
    """Bytes between the least that the options accept, at share 0, and their default, at 1."""
    default = command.run("inspect", model, *options, "--json")
    assert default.returncode == 0, default.stderr
    refused, accepted = 0, json.loads(default.stdout)["memory"]["kv_bytes"]
    most = accepted
    while accepted - refused > accepted // 16:
        middle = (refused + accepted) // 2
        fits = command.run("inspect", model, *options, "--kv-memory", middle).returncode == 0
        refused, accepted = (refused, middle) if fits else (middle, accepted)
    return int(accepted + share * (most - accepted))
