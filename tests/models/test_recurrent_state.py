"""Snapshots and drafts on a recurrent model change no bit of an answer."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from models.comparison import Errors, random_text
from models.tiny_models import edit_json, make_tokenizer
from server.live_server import LiveServer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SYSTEM = {"role": "system", "content": random_text(200)}
TWO_LETTERS = {token: 100 for token in make_tokenizer().encode("ab").ids}


def user(seed):
    return {"role": "user", "content": random_text(140, seed=seed)}


def answer(server, messages, **options):
    """Each choice's text and logprobs, and the usage."""
    request = {"messages": messages, "max_tokens": 150, "seed": 1, "logprobs": True}
    reply = server.json("/v1/chat/completions", request | {"logit_bias": TWO_LETTERS} | options)
    choices = [(one["message"]["content"], one["logprobs"]) for one in reply["choices"]]
    return choices, reply["usage"]


@pytest.fixture
def serve(lanner, tiny, device, tmp_path):
    (tmp_path / "template").write_text(TEMPLATE)
    options = ["--device", device, "--deterministic", "--threads", 1, "--context", 1024]
    options += ["--chat-template", tmp_path / "template", "--max-batch", 8]
    return lambda *more, model="qwen3_5": LiveServer(lanner, tiny(model).saved, *options, *more)


def test_a_system_prompt_and_a_next_turn_are_reused(serve, command, tiny, device):
    page = command.json("inspect", tiny("qwen3_5").saved, "--device", device)["memory"][
        "page_tokens"
    ]
    with serve() as server, serve("--no-prefix-cache") as forgetful:
        [(text, _)], first = answer(server, [SYSTEM, user(1)])

        def next_turn(reply):
            return [SYSTEM, user(1), {"role": "assistant", "content": reply}, user(3)]

        for messages, shared in [
            ([SYSTEM, user(2)], len(f"[system]{SYSTEM['content']}.[user]")),
            (next_turn(text), first["total_tokens"] - 1),
            (next_turn(f"<think>{text}</think>yes"), first["prompt_tokens"] - len("[assistant]")),
        ]:
            choices, usage = answer(server, messages, max_tokens=5, n=2)
            assert choices == answer(forgetful, messages, max_tokens=5, n=2)[0]
            assert usage["prompt_tokens_details"]["cached_tokens"] == shared // page * page


# With Gemma, only the draft has a state.
@pytest.mark.parametrize(
    ("model", "draft"),
    [("qwen3_5", "ngram"), ("qwen3_5", "first layer"), ("gemma3", "first layer")],
)
def test_a_rejected_draft_restores_the_state(serve, tiny, tmp_path, model, draft):
    if draft != "ngram":
        draft = shutil.copytree(tiny("qwen3_5").published, tmp_path / "draft")
        edit_json(draft / "config.json", num_hidden_layers=1)

    def answers(server):
        def ask(temperature):
            return answer(server, [user(1)], temperature=temperature)[0]

        with ThreadPoolExecutor() as pool:
            return [ask(0), ask(2), *pool.map(ask, (0, 0.5, 1))]

    with (
        serve("--draft", "none", model=model) as plain,
        serve("--draft", draft, model=model) as server,
    ):
        assert answers(server) == answers(plain)
        metrics = server.metrics()
    accepted, drafted = (
        metrics[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("accepted", "draft")
    )
    assert 0 < accepted < drafted


def test_going_on_from_a_snapshot_matches_transformers(serve, device, oracle):
    prompt, reply = make_tokenizer().encode(random_text(100)).ids, [70] * 70
    longer = prompt + reply + prompt[:9]
    # The bias forces the reply, and leaves the reported logprobs alone.
    request = {"max_tokens": len(reply), "logit_bias": {reply[0]: 100}, "logprobs": 1}
    with serve() as server:
        server.json("/v1/completions", request | {"prompt": prompt})
        result = server.json("/v1/completions", request | {"prompt": longer})
    assert result["usage"]["prompt_tokens_details"]["cached_tokens"] > len(prompt)
    got = result["choices"][0]["logprobs"]["token_logprobs"]
    wanted = oracle("qwen3_5", longer + reply)
    assert Errors.between(got, wanted.exact[-len(reply) :]).within(wanted.limits(device))
