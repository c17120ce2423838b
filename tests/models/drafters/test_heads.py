"""A wrongly wired head still gives the right text, so its logits are what is compared."""

import json
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from models.comparison import REFERENCE_LIMIT
from models.drafters.tiny_heads import GGUF_HEADS, HEADS, OTHER_HEADS
from models.variants import VOCABULARY

GUESSES = 4
ABSENT = -1e29  # logits under this are of tokens that a pass does not score
ROUNDING = 0.03  # of the logits' deviation: what 16-bit arithmetic leaves of three quarters of them
QUANTIZING = 0.3  # the same for 8-bit weights; a miswired head has about 1


def texts():
    """Two at once, which cross a page's edge; then one whose newest token starts a new page."""
    first, second = (random.Random(seed).choices(range(VOCABULARY), k=76) for seed in (1, 2))
    wave = [{"tokens": first, "prompt": 64}, {"tokens": second[:40], "prompt": 27}]
    return [wave, [{"tokens": first[:64] + second[:8], "prompt": 65}]]


def rehearse(bin_dir, files, device, frequent=False, **more):
    order = {"model": str(files[0]), "draft": str(files[1]), "device": device}
    order |= {"frequent": frequent, "guesses": GUESSES, "waves": texts()} | more
    line = [bin_dir / "draft_driver"]
    done = subprocess.run(line, input=json.dumps(order), capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    everything = [text["tokens"] for wave in texts() for text in wave]
    rounds = json.loads(done.stdout)
    assert len(rounds) > 6 and rounds[-1]["cached"] == 64
    return [(everything[one["text"]][: one["known"]], one) for one in rounds]


@torch.no_grad()
def check_logits(own, rounds, device, scored=None, limit=ROUNDING):
    errors = []
    for tokens, one in rounds:
        got, wanted = np.array(one["logits"]), own.logits(tokens, one["guesses"]).numpy()
        present = np.isfinite(wanted) if scored is None else np.broadcast_to(scored, got.shape)
        assert np.array_equal(got > ABSENT, present)
        errors.append(np.abs(got - wanted)[present] / wanted[present].std())
    errors = np.concatenate(errors)
    print(f"{device}: upper quartile {np.quantile(errors, 0.75):.2g}, worst {errors.max():.2g}")
    if device == "reference":
        assert errors.max() < REFERENCE_LIMIT
    assert np.quantile(errors, 0.75) < limit


@pytest.mark.parametrize("name", HEADS)
def test_logits_match_through_rejections_and_a_prefix_hit(bin_dir, head, name, device):
    own = head(name)
    check_logits(own, rehearse(bin_dir, own.files("safetensors"), device), device)


@pytest.mark.parametrize("name", OTHER_HEADS)
def test_so_do_those_of_its_near_kin(bin_dir, head, name):
    own = head(name)
    check_logits(own, rehearse(bin_dir, own.files("safetensors"), "reference"), "reference")


@pytest.mark.parametrize("name", GGUF_HEADS)
def test_a_gguf_has_the_same_head(bin_dir, head, name):
    own = head(name)
    check_logits(own, rehearse(bin_dir, own.files("gguf"), "reference"), "reference")


@pytest.mark.parametrize("name", ["mtp", "dflash2", "assistant"])
def test_the_frequent_pass_scores_both_ends_of_the_vocabulary(bin_dir, head, name, device):
    tokens = np.arange(VOCABULARY)
    scored = (tokens < VOCABULARY // 4) | (tokens >= VOCABULARY - 2)
    rounds = rehearse(bin_dir, head(name).files("safetensors"), device, frequent=True)
    check_logits(head(name), rounds, device, scored)


# By their places among the ways to split: all experts on the CPU, or the output head and 0, 1 or
# more layers. The assistant's caches then lie on both sides.
@pytest.mark.parametrize(
    "name, offload",
    [("mtp_experts", 2), ("mtp", 1), ("eagle3", 8), ("dflash2", 2), ("assistant", 4)],
)
def test_logits_match_in_a_split_model(bin_dir, head, name, offload):
    own = head(name)
    rounds = rehearse(bin_dir, own.files("safetensors"), "reference", offload=offload)
    check_logits(own, rounds, "reference")


@pytest.mark.long
@pytest.mark.parametrize("name", ["mtp", "dflash2", "assistant"])
def test_logits_match_on_an_emulated_gpu(bin_dir, head, name, lavapipe):
    check_logits(head(name), rehearse(bin_dir, head(name).files("safetensors"), "vulkan"), "vulkan")


@torch.no_grad()
def test_the_selector_walks_as_its_authors_do(bin_dir, head):
    own, differs = head("dflash2"), False
    for tokens, one in rehearse(bin_dir, own.files("safetensors"), "reference"):
        assert one["guesses"] == own.selected(tokens)[: len(one["guesses"])]
        differs |= one["guesses"] != np.argmax(one["logits"], 1).tolist()
    assert differs


def answer(command, model, draft, *options):
    """The reply, and how many guesses were made and accepted."""
    line = ["run", model, "one two three", "--raw", "--max-tokens", 60, "--ignore-eos", "--seed", 3]
    line += ["--logprobs", "--draft", draft, "--threads", 1, *options]
    if not {"cpu", "reference"} & set(options):
        line.append("--deterministic")
    reply = command.json(*line)
    return reply, reply.pop("drafted_tokens"), reply.pop("accepted_tokens")


# Guesses share the model's noise, so at a high temperature even a random head's are right.
HOT = ("--temperature", 30)
PENALIZED = (*HOT, "--presence-penalty", 2, "--frequency-penalty", 2, "--repetition-penalty", 2)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_changes_no_bit(command, drafting, name, device):
    model, draft = drafting(name)
    for options in [("--temperature", 0), PENALIZED, (*HOT, "--regex", "[a-zA-Z0-9 ]{50}")]:
        if "--regex" in options and name != "mtp":
            continue
        reply, drafted, accepted = answer(command, model, draft, "--device", device, *options)
        assert reply == answer(command, model, "none", "--device", device, *options)[0]
        assert drafted > 0 or "--regex" in options
        # EAGLE-3 and the selector guess among a part of the vocabulary, and so mostly miss.
        if options == PENALIZED and not name.startswith(("eagle3", "dflash2")):
            assert accepted > 20


def test_a_head_that_fails_is_seldom_run(command, drafting):
    model, draft = drafting("mtp")
    line = ["run", model, "one", "--raw", "--max-tokens", 400, "--ignore-eos", "--temperature", 0]
    usage = command.json(*line, "--draft", draft, "--presence-penalty", 1)
    assert 0 < usage["drafted_tokens"] - usage["accepted_tokens"] < 25


@pytest.mark.parametrize("name", ["mtp", "dflash2", "assistant"])
def test_ranks_draft_with_a_head(command, drafting, name):
    model, draft = drafting(name)
    options = ("--device", "cpu", "--tensor-parallel", 2, *PENALIZED)
    reply, drafted, _ = answer(command, model, draft, *options)
    assert drafted > 0 and reply == answer(command, model, "none", *options)[0]


def test_an_assistant_guesses_alike_with_ranks(command, drafting):
    """Its logits decide what is accepted. On the reference, ranks hardly change the text."""
    warm = (*drafting("assistant"), "--device", "reference", "--temperature", 5, "--top-p", 1)
    reply, drafted, accepted = answer(command, *warm)
    shared, *counts = answer(command, *warm, "--tensor-parallel", 2)
    assert shared["tokens"] == reply["tokens"]
    assert counts == [drafted, accepted] and 0 < accepted < drafted


def head_in_use(command, model, *options):
    return command.json("inspect", model, *options)["draft_head"]


def test_by_default_the_head_in_or_beside_the_model_runs(command, head, bin_dir, tmp_path):
    own = head("mtp_experts")
    assert head_in_use(command, own.files("safetensors")[0]) == "MTP"
    assert head_in_use(command, own.files("safetensors")[0], "--draft", "none") is None

    model = shutil.copy(own.tiny.gguf, tmp_path / "Tiny-1B-F16.gguf")
    own.write_lone_gguf(tmp_path / "mtp-Tiny-2B-F32.gguf")
    assert head_in_use(command, model) is None
    assert "has no MTP head" in command.run("run", model, "hi", "--draft", "mtp").stderr
    own.write_lone_gguf(tmp_path / "mtp-tiny-1b-F32.gguf")
    check_logits(own, rehearse(bin_dir, (model, "auto"), "reference"), "reference")


@pytest.mark.parametrize("name", ["mtp", "mtp_deepseek", "mtp_glm", "mtp_nemotron", "mtp_streams"])
def test_quantizing_keeps_the_head(command, bin_dir, head, drafting, name, tmp_path):
    model = head(name).files("safetensors")[0]
    assert command.run("quantize", model, tmp_path / "q.gguf", "--to", "q8_0").returncode == 0
    rounds = rehearse(bin_dir, (tmp_path / "q.gguf", "mtp"), "cpu")
    check_logits(head(name), rounds, "cpu", limit=QUANTIZING)
    assert answer(command, *drafting(name), "--quantize", "q8_0", *HOT)[2] > 20


def test_a_head_for_another_model_is_refused_by_name(command, head, tiny, tmp_path):
    shallow = tiny("llama").saved
    for name, why in [
        ("eagle3", "it reads the input of layer -1"),
        ("dflash", "it expects a layer count of 14, and the model's is 2"),
        ("assistant", "the model is of the family llama"),
    ]:
        draft = head(name).files("safetensors")[1]
        error = command.run("run", shallow, "hi", "--draft", draft).stderr
        assert re.search(f"{draft} was made for another model than {shallow}: .*{why}", error), (
            error
        )
    assert "is a draft head" in command.run("run", draft, "hi").stderr

    # One that merely lies beside the model is left out.
    model = shutil.copy(tiny("llama").gguf, tmp_path / "tiny.gguf")
    shutil.copy(head("eagle3").files("gguf")[1], tmp_path / "eagle3-tiny.gguf")
    done = command.run("run", model, "hi", "--raw", "--max-tokens", 1)
    assert done.returncode == 0 and "the draft head is left out" in done.stderr
