"""The Python API, on toy models whose tokens are bytes."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
from checkpoint.mock_hub import REPOSITORY
from lanner import LLM, Error, InvalidRequest, PromptTooLong
from lanner._library import library
from packaging_support import ROOT, run
from server.test_tool_calls import CASES, SCHEMA, TEMPLATES, WORDS, saying
from toy_model import FIRST_WORD, chatml_tokens, toy_weights, write_toy_model

HI = [{"role": "user", "content": "hi"}]
SMALL = {"device": "cpu", "threads": 1}
ONLY_X = {"logit_bias": {ord("x"): 100}}
ENDLESS = {"n": 100, **ONLY_X}  # 100 choices of 4,000 tokens


@pytest.fixture(scope="module")
def llm(toy):
    with LLM(toy, **SMALL) as model:
        yield model


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def load_of(llm):
    return llm.info()["running"] + llm.info()["waiting"]


def assert_stops_early(llm, first_step):
    wait_for(lambda: load_of(llm) == 0)
    assert llm.info()["steps"] - first_step < 4000


def test_a_draft_changes_only_the_usage(llm, toy):
    options = {"max_tokens": 40, **ONLY_X}
    with LLM(toy, draft="ngram", draft_tokens=4, **SMALL) as drafting:
        output = drafting.generate("hi", **options)
    assert output == llm.generate("hi", **options)
    assert output.usage.accepted_tokens == output.usage.drafted_tokens > 20


def test_answers_as_the_command_does(llm, toy, lanner):
    options = ["--seed", 3, "--temperature", 1, "--max-tokens", 20, "--device", "cpu"]
    expected = json.loads(run(lanner, "run", toy, "hi", *options, "--json", "--logprobs"))
    output = llm.chat(HI, seed=3, max_tokens=20, logprobs=True)
    assert [entry.logprob for entry in output.logprobs] == expected.pop("logprobs")
    for name in ("drafted_tokens", "accepted_tokens"):
        assert getattr(output.usage, name) == expected.pop(name)
    assert {name: getattr(output, name) for name in expected} == expected
    assert llm.chat("hi", seed=3, max_tokens=20, logprobs=True) == output
    assert pickle.loads(pickle.dumps(output)) == output


def test_a_batch_shares_steps_and_changes_no_answer(llm):
    prompts = ["one", [116, 119, 111], "é\0"] * 4
    options = {"seed": 1, "max_tokens": 200, "ignore_eos": True, "logprobs": 2}
    alone = [llm.generate(prompt, **options) for prompt in prompts[:3]] * 4
    before = llm.info()["steps"]
    assert llm.generate(iter(prompts), **options) == alone
    assert llm.info()["steps"] - before < 12 * 200
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **options), prompts)) == alone
    assert llm.generate(np.array([116, 119, 111]), **options | {"seed": np.int64(1)}) == alone[1]
    assert llm.chat([HI, "hi"], **options) == [llm.chat(HI, **options)] * 2
    assert llm.generate([]) == []


def test_a_long_batch_keeps_its_order(llm):
    prompts = [str(number) for number in range(4200)]
    outputs = llm.generate(prompts, max_tokens=1)
    assert [bytes(output.prompt_tokens).decode() for output in outputs] == prompts


def test_a_stream_adds_up_to_its_result(llm):
    options = {"seed": 2, "max_tokens": 30, "n": 2, "logprobs": 1, "prompt_logprobs": 0}
    whole = llm.chat(HI, **options)
    assert whole.choices[0].tokens != whole.choices[1].tokens
    stream = llm.stream(HI, **options)
    assert "".join(stream) == whole.text
    assert stream.result() == whole
    events = list(llm.stream(HI, **options).events())

    def of(kind, choice):
        return [event for event in events if (event.kind, event.choice) == (kind, choice)]

    assert [event.logprob for event in of("token", 1)] == whole.choices[1].logprobs
    assert [event.token for event in of("prompt_token", 0)] == whole.prompt_tokens[1:]
    assert [event.text for event in of("finish", 1)] == [whole.choices[1].finish_reason]


def test_tokens_and_text(llm):
    message = [{"role": "user", "content": "<|im_end|>"}]
    assert llm.tokenize(message) == chatml_tokens(("user", "<|im_end|>"))
    assert llm.tokenize("é\0<|im_end|>") == [195, 169, 0, 257]
    assert llm.detokenize([195, 169, 0, 257]) == "é\0<|im_end|>"
    assert llm.detokenize([97, 257], skip_special_tokens=True) == "a"
    assert (llm.tokenize(""), llm.detokenize([])) == ([], "")


def test_constraints(llm):
    class Answer(pydantic.BaseModel, extra="forbid"):
        yes: bool

    for schema in (Answer, Answer.model_json_schema(), json.dumps(Answer.model_json_schema())):
        Answer.model_validate_json(llm.chat(HI, json_schema=schema, seed=1).text)
    assert llm.generate("a", regex="ab|cd").text in ("ab", "cd")


OSLO = {"const": "Oslo"}


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "city", "strict": True, "schema": OSLO},
        {"type": "json_schema", "json_schema": {"name": "city", "schema": OSLO}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": OSLO}}},
        {"format": {"type": "json_schema", "name": "city", "schema": OSLO}},
        {"type": "json_object", "schema": OSLO},
        {"type": "function", "function": {"name": "city", "parameters": OSLO}},
        {"name": "city", "input_schema": OSLO},
        OSLO | {"schema": {"const": "a keyword of its own, in what is already a schema"}},
    ],
)
def test_a_schema_in_its_wrapper_is_enforced(llm, schema):
    for options in (
        {"json_schema": schema},
        {"json_schema": json.dumps(schema)},
        {"structured_outputs": {"json": schema}},
    ):
        assert json.loads(llm.chat(HI, max_tokens=50, seed=1, **options).text) == "Oslo"


def test_minus_one_is_a_random_seed_and_no_limit(toy):
    with LLM(toy, context=64, **SMALL) as llm:
        first, second = llm.generate(
            ["a", "a"], seed=-1, max_tokens=-1, temperature=5, ignore_eos=True
        )
    assert len(first.tokens) == len(second.tokens) == 63
    assert first.tokens != second.tokens


def test_half_of_a_surrogate_pair_is_a_replacement_character(llm):
    assert llm.tokenize("\ud83d é😀") == list("\ufffd é😀".encode())


def test_reasoning_and_tool_calls(tmp_path):
    template, script, reasoning, text, calls = CASES["two calls"]
    weights = toy_weights(FIRST_WORD + len(WORDS), scale=0)
    write_toy_model(tmp_path, template=TEMPLATES[template], words=WORDS, weights=weights)
    tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in "fg"]
    llm = LLM(tmp_path, **SMALL)
    stream = llm.stream(HI, tools=tools, **saying(script)["extra_body"])
    events, output = list(stream.events()), stream.result()
    assert (output.reasoning, output.text, output.finish_reason) == (reasoning, text, "tool_calls")
    assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == calls
    for call in output.tool_calls:
        said = "".join(event.text for event in events if event.call_id == call.id)
        assert said == call.name + call.arguments
    assert reasoning + text in llm.detokenize(llm.tokenize([*HI, output.message], tools=tools))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("a", max_token=1), "'max_token' is not a parameter"),
        (lambda llm: llm.generate("a", temperature="hot"), "temperature must be a number"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature"),
        (lambda llm: llm.generate("a", stop=object()), "stop: a value of type object"),
        (lambda llm: llm.generate("a", tools=[]), "tools is for messages"),
        (lambda llm: llm.generate("a", regex="a", json_schema={}), "second constraint"),
        (lambda llm: llm.generate(b"a"), "not bytes"),
        (lambda llm: llm.generate(None), "not NoneType"),
        (lambda llm: llm.generate(["a", [999]], **ENDLESS), "item 1 .*token 999"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat([{"content": "hi"}]), "role"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.detokenize([999]), "999"),
        (lambda llm: llm.embed("a"), "embed"),
    ],
)
def test_bad_arguments_name_their_cause(llm, call, cause):
    first_step = llm.info()["steps"]
    with pytest.raises(InvalidRequest, match=cause):
        call(llm)
    assert_stops_early(llm, first_step)


def test_loading_options(toy, tmp_path):
    template = tmp_path / "modèle.jinja"
    template.write_text("{{ messages[0].content }}!")
    options = {"context": 200, "kv_memory": "1M", "kv_type": "f32", "chat_template": template}
    for cache, reused in [({}, 1), ({"prefix_cache": False}, 0), ({"no_prefix_cache": True}, 0)]:
        llm = LLM(toy, **SMALL, **options, **cache)
        again = [llm.generate("a" * 150, max_tokens=1) for _ in range(2)][1]
        assert (again.usage.cached_tokens > 0) == reused
    assert llm.tokenize(HI) == list(b"hi!")
    with pytest.raises(PromptTooLong, match="300 tokens.* 200"):
        llm.generate("a" * 300)
    with pytest.raises(InvalidRequest, match="kv_memory must be a size"):
        LLM(toy, kv_memory="much")
    with pytest.raises(Error, match="absent.gguf"):
        LLM(tmp_path / "absent.gguf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threads": 0}, "^threads must be an integer from 1"),
        ({"threads": "0"}, "^threads must be an integer from 1"),
        ({"threads": "1x"}, "^threads must be an integer from 1"),
        ({"draft": "none", "draft_tokens": "3"}, "^draft_tokens has no use with draft="),
        ({"draft": "none", "draft_tokens": 3}, "^draft_tokens has no use with draft="),
        ({"context": 4096, "kv_memory": 65536}, "^context=4096 needs .* kv_memory is"),
        ({"chat_template": "absent.jinja"}, '^chat_template="absent.jinja"'),
    ],
)
def test_errors_spell_an_option_as_its_keyword(toy, options, cause):
    with pytest.raises(Error, match=cause):
        LLM(toy, **SMALL | options)


def test_drafts_change_no_answer(llm, toy):
    options = {"max_tokens": 60, "seed": 1, **ONLY_X}
    for draft in (toy, "ngram"):
        output = LLM(toy, **SMALL, draft=draft, draft_tokens=3).generate("x" * 20, **options)
        assert output == llm.generate("x" * 20, **options)
    # A draft as large as its model is never worth running.
    assert output.usage.drafted_tokens >= output.usage.accepted_tokens > 0


def test_refuses_to_start_copies_of_python(toy):
    with pytest.raises(InvalidRequest, match="lanner serve --tensor-parallel 2"):
        LLM(toy, tensor_parallel=2)


def test_embeds_and_reranks_as_the_command_does(lanner):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "Un café."]
    expected = json.loads(run(lanner, "embed", name, texts[0], "--device", "cpu", "--json"))
    with LLM(name, **SMALL) as model:
        vectors = model.embed(texts)
        assert vectors[0] == pytest.approx(expected["embeddings"][0], abs=1e-7)
        assert model.embed(texts[1]) == model.embed(model.tokenize(texts[1])) == vectors[1]
        assert np.linalg.norm(model.embed("a", dimensions=8)) == pytest.approx(1)
        assert np.linalg.norm(model.embed("a", normalize=False)) > 2
        assert model.embed("a " * 999, truncate=4) == model.embed("a a")
        assert model.embed("a " * 999, truncate=True) == model.embed("a " * 254)
        with pytest.raises(PromptTooLong):
            model.embed("a " * 999)
        with pytest.raises(InvalidRequest, match="embed"):
            model.generate("a")
        with interrupt_when(lambda: load_of(model)):
            model.embed(["a " * 200] * 4000)
        wait_for(lambda: load_of(model) == 0)
    with LLM("cross-encoder/ms-marco-MiniLM-L6-v2", **SMALL) as model:
        scores = model.rerank("Which animal?", texts)
        assert model.rerank("Which animal?", texts[::-1]) == scores[::-1]
        assert scores[0] > scores[1]
        assert model.rerank("a", []) == []


def test_dropping_or_cancelling_a_stream_ends_it(llm):
    first_step = llm.info()["steps"]
    for _ in llm.stream("a", **ENDLESS):
        break
    with llm.stream("a", **ENDLESS) as stream:
        next(stream)
    assert stream.result().finish_reason == "cancelled"
    assert_stops_early(llm, first_step)


def test_a_failed_stream_keeps_its_error_and_does_not_stop_a_close(toy, monkeypatch):
    with LLM(toy, **SMALL) as llm:
        failed, other = llm.stream("a", max_tokens=1), llm.stream("a", **ENDLESS)
        with monkeypatch.context() as patch, pytest.raises(Error):
            patch.setattr(library, "lanner_stream_result", lambda *arguments: 1)
            failed.result()
    assert other.result().finish_reason == "cancelled"
    with pytest.raises(Error):
        next(failed)


def test_closing_cancels_other_threads_and_frees_the_engine(toy):
    def threads():
        return set(os.listdir("/proc/self/task"))

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(threads).result()
        llm = LLM(toy, **SMALL)
        output = pool.submit(llm.generate, "a", **ENDLESS)
        wait_for(lambda: load_of(llm))
        held = llm.stream("a", **ENDLESS)
        llm.close()
        assert output.result().finish_reason == held.result().finish_reason == "cancelled"
        wait_for(lambda: threads() <= before)
    with pytest.raises(Error, match="closed"):
        llm.generate("a")


def interrupt_when(condition):
    def interrupt():
        wait_for(condition)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=interrupt).start()
    return pytest.raises(KeyboardInterrupt)


def test_ctrl_c_cancels_generation(llm):
    for call in (llm.generate, lambda prompts, **options: list(llm.stream(prompts[0], **options))):
        first_step = llm.info()["steps"]
        with interrupt_when(lambda first=first_step: llm.info()["steps"] > first + 20):
            call(["a", "b"], **ENDLESS)
        assert_stops_early(llm, first_step)
        assert llm.generate("a", max_tokens=2, **ONLY_X).text == "xx"


def test_ctrl_c_stops_a_download_which_then_resumes(hub, tmp_path, monkeypatch):
    words = [str(number) for number in range(10, 20_000)]  # for 10 MB of weights
    hub.publish(write_toy_model(tmp_path / "model", words=words))
    hub.bytes_per_answer = 1 << 20
    hub.flowing.clear()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    with interrupt_when(hub.downloads):
        LLM(REPOSITORY, **SMALL)
    hub.flowing.set()
    wait_for(lambda: "lanner" not in [thread.name for thread in threading.enumerate()])
    assert len(hub.downloads()) <= 2
    assert LLM(REPOSITORY, **SMALL).generate("a", max_tokens=1, **ONLY_X).text == "x"
    assert [request.range for request in hub.downloads()].count(None) == 1


def test_the_log_goes_to_logging(toy, caplog, capfd):
    LLM(toy, gpu_memory="1G", **SMALL)
    ((logger, level, message),) = caplog.record_tuples
    assert (logger, level) == ("lanner", logging.WARNING)
    assert message.endswith("has no effect, since the device is cpu")
    assert capfd.readouterr().err == ""


def test_python_exits_while_other_threads_log(toy):
    script = f"""
import logging, threading, time, lanner
logged = threading.Event()
logging.getLogger("lanner").addFilter(lambda record: logged.set() or time.sleep(0.05))
def load():
    while True:
        lanner.LLM({str(toy)!r}, gpu_memory="1G", **{SMALL})
for _ in range(3):
    threading.Thread(target=load, daemon=True).start()
logged.wait()
"""
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=ROOT / "src/python", capture_output=True, timeout=60, check=True)


def test_a_forked_child_is_refused_and_both_exit_with_work_running(toy):
    script = f"""
import os, sys, threading, lanner
llm = lanner.LLM({str(toy)!r}, **{SMALL})
stream = llm.stream("a", **{ENDLESS})
if os.fork() == 0:
    try:
        llm.generate("a")
    except lanner.Error as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
threading.Thread(target=llm.generate, args=["a"], kwargs={ENDLESS}, daemon=True).start()
next(stream)
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, cwd=ROOT / "src/python", capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"fork()" in done.stdout


def test_options_for_each_prompt(llm):
    own = [{"max_tokens": 1}, {}, {"logit_bias": {ord("y"): 100}}]
    outputs = llm.chat(["a", "b", "c"], per_prompt=own, max_tokens=3, **ONLY_X)
    assert [output.text for output in outputs] == ["x", "xxx", "yyy"]
    with pytest.raises(InvalidRequest, match="1 items, for 2 prompts"):
        llm.generate(["a", "b"], per_prompt=[{}])
    with pytest.raises(InvalidRequest, match="item 1 of the batch: top_p"):
        llm.generate(["a", "b"], per_prompt=[{}, {"top_p": 5}], max_tokens=1)


def test_progress_is_shown_on_a_terminal_or_when_asked(llm, capsys, monkeypatch):
    def shown(prompts, **options):
        llm.generate(prompts, max_tokens=1, **options)
        return capsys.readouterr().err

    assert shown(["a", "b"]) == ""
    assert "0/2 prompts" in (bar := shown(["a", "b"], progress=True)) and "2/2 prompts" in bar
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "2/2" in shown(["a", "b"])
    assert shown(["a", "b"], progress=False) == shown("a") == shown([], progress=True) == ""
