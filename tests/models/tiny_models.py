"""Makes tiny random models with Transformers.

    PYTHONPATH=tests python -m models.tiny_models FOLDER [VARIANT...]

Each variant gets, under FOLDER/VARIANT:

    saved/       as this version of Transformers saves it
    published/   the same weights, with the config as variants.py spells it
    model.gguf   as llama.cpp's converter would write it, where GGUF can express the config
"""

import copy
import json
import shutil
import sys
from functools import cached_property
from pathlib import Path

import torch
import transformers
from models.tiny_gguf import write_gguf
from models.variants import LONG_VARIANTS, VARIANTS, VOCABULARY
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

END = "<|end|>"
# AutoModelForCausalLM lacks these, or makes only their text model.
WITH_TOWERS = ["qwen3_5", "qwen3_vl", "qwen3_vl_moe", "mistral3"]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make_tokenizer():
    """Bytes, then merges that no lower-case text uses, then END: a letter is one token."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Q", second) for second in tokens[: VOCABULARY - len(tokens) - 1]]
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


def save_tokenizer(folder):
    make_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def instantiate(config, dtype, attention="eager"):
    """Eager by default, since the other kinds of attention can drop a softcap."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    make = transformers.AutoModelForCausalLM.from_config
    if config.model_type in WITH_TOWERS:
        make = transformers.AutoModelForImageTextToText.from_config
    return make(config, dtype=dtype, attn_implementation=attention).eval()


def random_weight(name, shape, variant):
    """Activations stay near 1, and no gain, bias or scale is near its neutral value."""
    family = variant.text_config["model_type"]
    noise = torch.randn(shape)
    if name.endswith(("layer_scalar", "scale")):
        return 0.5 + torch.rand(shape)
    if name.endswith("sinks"):
        return 2 + noise
    if name.endswith("A_log"):  # heads that remember from a token to a hundred
        return torch.linspace(-4.5, 1, shape[0])[torch.randperm(shape[0])]
    if name.endswith("bias"):
        return 0.3 * noise
    if len(shape) == 1:
        gain = 1 + 0.25 * noise
        if "post_" in name:
            gain *= variant.post_norm_gain
        if family.startswith("gemma4") and "q_norm" in name:  # stands for the scale of scores
            gain *= 1.5 * shape[0] ** -0.5
        lacks_one = (
            family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
            and "linear_" not in name
        )
        return gain - 1 if lacks_one else gain
    if "ngram_embedding" in name:
        return noise
    if any(table in name for table in ("embed", "wte", "wpe", "lm_head")):
        return 0.25 * noise
    inputs = shape[-2] if family == "gpt2" else shape[-1]
    if family == "gpt_oss" and "experts" in name:  # large enough to meet the clamp at 7
        inputs = shape[-2] / 16 if "gate_up" in name else shape[-2] * 64
    return noise * inputs**-0.5


def pack_as_mxfp4(weight):
    """Replaces an [experts, inputs, outputs] weight by random MXFP4 values of a like size."""
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    exponent = 127 + int((weight.std() / 3).log2().floor())
    scales = torch.randint(exponent, exponent + 2, blocks.shape[:-1], dtype=torch.uint8)
    weight.copy_(convert_moe_packed_tensors(blocks, scales))
    return blocks, scales


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class TinyModel:
    """Its weights are exact in bfloat16, so every format and oracle starts from the same ones."""

    def __init__(self, name, root):
        self.variant = (VARIANTS | LONG_VARIANTS)[name]
        self.folder = Path(root) / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.packed = {}  # MXFP4 blocks and scales, by the name of the weight that they stand for

        model = instantiate(self.variant.config, torch.bfloat16)
        self.weights = model.state_dict()
        torch.manual_seed(0)
        for key, weight in self.weights.items():
            if weight.is_floating_point():
                weight.copy_(random_weight(key, weight.shape, self.variant))
            if self.variant.mxfp4 and weight.dim() == 3:
                self.packed[key] = pack_as_mxfp4(weight)

    def model(self, dtype=torch.float32, attention="eager"):
        model = instantiate(self.variant.config, dtype, attention)
        model.load_state_dict(self.weights)
        return model

    @cached_property
    def saved(self):
        folder = self.folder / "saved"
        self.model(torch.bfloat16).save_pretrained(folder)
        save_tokenizer(folder)
        if "mtp_num_hidden_layers" in self.variant.text_config:  # published, but not modelled
            edit_tensors(folder, lambda saved: saved.update({"mtp.fc.weight": torch.ones(4, 8)}))
        if self.packed:
            edit_tensors(folder, self._swap_in_packed)
            edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
        return folder

    @cached_property
    def published(self):
        folder = shutil.copytree(self.saved, self.folder / "published", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.variant.config))
        return folder

    @cached_property
    def gguf(self):
        return self.write_gguf(self.folder / "model.gguf")

    def write_gguf(self, path, **options):
        write_gguf(path, self, json.loads(make_tokenizer().to_str()), **options)
        return path

    def _swap_in_packed(self, tensors):
        for key, (blocks, scales) in self.packed.items():
            del tensors[key]
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}


if __name__ == "__main__":
    for name in sys.argv[2:] or VARIANTS:
        tiny = TinyModel(name, sys.argv[1])
        print(tiny.saved, tiny.published, tiny.gguf if tiny.variant.gguf else "")
