"""Each tower against Transformers, from image files to logprobs."""

import functools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers
from media.pictures import as_viewed, picture, saved
from models.comparison import REFERENCE_LIMIT, Errors
from models.test_offload import gpu  # noqa: F401
from models.test_vision_serving import CHATS, bits, reply
from models.tiny_models import edit_json, edit_tensors
from models.tiny_vision import ID, SEERS, SPECIAL, reply_logprobs
from PIL import Image, ImageDraw
from server.live_server import LiveServer

QUESTION = "what differs?"
# Too large for every processor, too small for some, and thin.
FILES = {
    "wide.jpg": saved(picture(131, 70), "JPEG"),
    "small.png": saved(picture(17, 29, seed=1)),
    "thin.png": saved(picture(9, 100, seed=2)),
}
NO_SPECIAL_TOKENS = [f"--logit-bias={ID[token]}=-100" for token in SPECIAL]


@pytest.fixture(scope="module")
def ask(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for name, data in FILES.items():
        (folder / name).write_bytes(data)

    def ask(model, *options, files=FILES, runner=command.json):
        images = [f"--image={folder / name}" for name in files]
        sampling = ["--temperature", 9, "--seed", 1, "--max-tokens", 40, "--logprobs"]
        return runner("run", model, QUESTION, *images, *sampling, *NO_SPECIAL_TOKENS, *options)

    return ask


@pytest.fixture(scope="module")
def check(seer):
    @functools.cache
    def expected(name, reply):
        inputs = seer(name).inputs([as_viewed(data) for data in FILES.values()], QUESTION)
        return inputs["input_ids"][0].tolist(), seer(name).oracle(inputs, list(reply))

    def check(name, result, device):
        prompt, oracle = expected(name, tuple(result["tokens"]))
        assert result["prompt_tokens"] == prompt
        oracle.check(logprobs_of(result), device)

    return check


def logprobs_of(result):
    return np.array(result["logprobs"])


@pytest.mark.parametrize("name", SEERS)
def test_matches_transformers(name, device, seer, ask, check):
    check(name, ask(seer(name).folder, "--device", device), device)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "qwen3_vl" else pytest.mark.long) for name in SEERS],
)
def test_on_an_emulated_gpu(name, lavapipe, seer, ask, check):
    check(name, ask(seer(name).folder, "--device", "vulkan"), "vulkan")


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen4_exp", "gemma3"])
def test_among_ranks(name, seer, ask, check, monkeypatch):
    monkeypatch.setenv("LANNER_COLLECTIVES", "mpi")
    options = [seer(name).folder, "--tensor-parallel", 2]
    check(name, ask(*options, "--device", "reference"), "reference")
    options += ["--device", "cpu"]
    assert ask(*options, "--prefill-chunk", 13)["logprobs"] == ask(*options)["logprobs"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_donors"])
def test_beside_a_split_model(name, gpu, seer, ask, check, command, lanner):  # noqa: F811
    options = ["--device", gpu, "--deterministic", "--context", 512, "--max-batch", 4]
    options += ["--kv-memory", 8 << 20]
    plan = command.json("inspect", seer(name).folder, *options, "--no-vision")["memory"]
    size = (plan["weight_bytes"] * 2 // 3 + plan["scratch_bytes"] + (8 << 20)) * 32 // 31
    probe = command.json("inspect", seer(name).folder, *options, "--no-vision", "--gpu-memory=1G")
    options += ["--gpu-memory", size + (1 << 30) - probe["memory"]["free_bytes"]]
    split = command.json("inspect", seer(name).folder, *options)
    assert split["on_cpu"] and split["vision"]["device"] == "cpu"
    check(name, ask(seer(name).folder, *options), gpu)
    # Another --prefill-chunk would move the split, so the chunks are cut by neighbours.
    with LiveServer(lanner, seer(name).folder, *options) as server, ThreadPoolExecutor(4) as pool:
        alone = [bits(reply(server, chat, cache_salt=str(i))) for i, chat in enumerate(CHATS)]
        assert list(pool.map(lambda chat: bits(reply(server, chat)), CHATS * 2)) == alone * 2


def add_a_head(tensors):
    """The fourth layer once more, reading the newest token alone."""
    layer = "model.language_model.layers.3."
    for name in [name for name in tensors if name.startswith(layer)]:
        tensors[name.replace(layer, "mtp.layers.0.")] = tensors[name].clone()
    tensors["mtp.fc.weight"] = torch.eye(64, 128)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.zeros(64)


@pytest.mark.parametrize("device", ["cpu", "cuda", "vulkan"], indirect=True)
def test_drafts_change_no_bit(device, seer, ask, tmp_path):
    folder = shutil.copytree(seer("qwen3_5_deep").folder, tmp_path / "model")
    edit_tensors(folder, add_a_head)
    # Guesses share the model's noise, so at this temperature many are right.
    options = [folder, "--device", device, "--deterministic", "--temperature", 99, "--threads", 1]
    plain = ask(*options, "--draft", "none")
    for draft in "mtp", seer("qwen3_vl").folder:
        result = ask(*options, "--draft", draft)
        assert result["logprobs"] == plain["logprobs"] and result["accepted_tokens"] > 0


@pytest.mark.parametrize("name", SEERS)
def test_quantize_writes_an_mmproj(name, seer, ask, command, tmp_path):
    folder, model = seer(name).folder, tmp_path / "model.gguf"
    mmproj = command.json("quantize", folder, model, "--to", "q8_0")["mmproj"]
    # The file has the patches' matrix in f32, for which some processors round in another way.
    wanted = ask(folder, "--device", "reference", "--quantize", "q8_0")
    got = ask(model, "--device", "reference")
    assert got["prompt_tokens"] == wanted["prompt_tokens"] and got["tokens"] == wanted["tokens"]
    assert Errors.between(logprobs_of(got), logprobs_of(wanted)).worst < REFERENCE_LIMIT

    deep = SEERS[name].config["vision_config"].get("deepstack_visual_indexes")
    keys = gguf.GGUFReader(model).fields.items()
    stated = [entry.contents() for key, entry in keys if key.endswith(".n_deepstack_layers")]
    assert stated == ([len(deep)] if deep else [])

    # llama.cpp's own table has each name, but for the 12B's, which are newer than its package.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
    endings = (".weight", ".weight.1", ".bias", ".input_min", ".input_max")
    for tensor in gguf.GGUFReader(mmproj).tensors:
        known = names.get_name(tensor.name, (*endings, ".output_min", ".output_max"))
        assert known == tensor.name or "patch_norm" in tensor.name


def without_lanners_key(source, target, rename=lambda name: name):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "clip")
    for key, entry in reader.fields.items():
        if key.startswith("clip."):
            writer.add_key_value(key, entry.contents(), *entry.types)
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def swap_up_and_down(name):
    return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3"])
def test_an_mmproj_with_only_standard_keys(name, seer, ask, check, command, tmp_path):
    written = command.json("quantize", seer(name).folder, tmp_path / "m.gguf", "--to", "q8_0")
    without_lanners_key(written["mmproj"], tmp_path / "old.gguf", swap_up_and_down)
    options = ["--device", "reference", "--mmproj", tmp_path / "old.gguf"]
    check(name, ask(seer(name).folder, *options), "reference")


def test_finds_the_mmproj_that_suits(seer, command, tmp_path):
    model = tmp_path / "Tiny-VL-Q8_0.gguf"
    ours = command.json("quantize", seer("smolvlm").folder, model, "--to", "q8_0")["mmproj"]
    for name, suits in [
        ("mmproj-Other-VL-f16.gguf", False),
        ("mmproj-tiny-vl-f16.gguf", True),
        ("mmproj-BF16.gguf", True),
    ]:
        ours = shutil.move(ours, tmp_path / name)
        assert bool(command.json("inspect", model)["vision"]) == suits, name


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma4", "mistral3"])
def test_image_tokens_bounds_an_image(name, seer, ask):
    row = {"smolvlm": "<image>", "qwen3_vl": "<|image_pad|>", "gemma4": "<|image|>"}
    for file in ("wide.jpg", "thin.png"):
        prompt = ask(seer(name).folder, "--image-tokens", 27, files=[file])["prompt_tokens"]
        assert (9 if file == "wide.jpg" else 1) <= prompt.count(ID[row.get(name, "[IMG]")]) <= 27


def lose_the_processor(folder):
    (folder / "preprocessor_config.json").unlink()


def lose_a_tensor(folder):
    edit_tensors(folder, lambda tensors: tensors.pop("model.visual.merger.norm.bias"))


def ask_for_nearest(folder):
    edit_json(folder / "preprocessor_config.json", resample=0)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lose_the_processor, "preprocessor_config.json is missing"),
        (lose_a_tensor, "v.post_ln.bias is missing"),
        (ask_for_nearest, "resample is 0"),
    ],
)
def test_a_damaged_tower_costs_only_images(damage, reason, seer, ask, command, tmp_path):
    folder = shutil.copytree(seer("qwen3_vl").folder, tmp_path / "model")
    damage(folder)
    assert ask(folder, files=[])["tokens"] == ask(seer("qwen3_vl").folder, files=[])["tokens"]
    refused = ask(folder, runner=command.run)
    assert refused.returncode == 1 and reason in refused.stderr.splitlines()[-1]


def test_no_vision_is_named_in_the_refusal(seer, ask, command):
    refused = ask(seer("smolvlm").folder, "--no-vision", runner=command.run)
    assert refused.returncode == 1 and "--no-vision" in refused.stderr


def test_a_tower_that_does_not_fit_is_left_out(seer, command, tmp_path):
    folder = shutil.copytree(seer("gemma4").folder, tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    edit_json(
        folder / "processor_config.json", image_processor=settings | {"max_soft_tokens": 9999}
    )
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["use_bidirectional_attention"] = None
    config["vision_config"]["pooling_kernel_size"] = 16  # so a million patches, in over 2 GiB
    edit_json(folder / "config.json", **config)
    line = ["prlimit", f"--as={2 << 30}", command.path, "inspect", folder, "--device=cpu", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["vision"] is None
    assert done.stderr.count("\n") == 1 and "does not fit" in done.stderr


@pytest.mark.long
def test_the_trained_smolvlm_answers_as_transformers_does(command, tmp_path):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What colour is the circle?"
    drawing = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(drawing).ellipse((120, 20, 280, 180), "red")
    drawing.save(tmp_path / "circle.jpg")
    options = ["--image", tmp_path / "circle.jpg", "--image-tokens", 192, "--temperature", 0]
    result = command.json("run", name, question, *options, "--device", "cpu", "--logprobs")
    assert "red" in result["text"].lower()

    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(name, size={"longest_edge": 1024}),
        transformers.AutoTokenizer.from_pretrained(name),
        image_seq_len=64,
    )
    text = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"
    inputs = processor(text=text, images=[Image.open(tmp_path / "circle.jpg")], return_tensors="pt")
    assert result["prompt_tokens"] == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    errors = Errors.between(logprobs_of(result), reply_logprobs(model, inputs, result["tokens"]))
    print(result["text"], errors)
    assert errors.worst < 25 * REFERENCE_LIMIT
