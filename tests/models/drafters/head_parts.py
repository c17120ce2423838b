"""What tiny random draft heads share. Each has files, and logits from an outside oracle.

An oracle takes the tokens so far, of which the model has run all but the last, and the guesses that
were made. Row i of its result scores guess i.
"""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch
from models.tiny_models import TinyModel, random_weight
from models.variants import LONG_VARIANTS, VARIANTS
from safetensors.torch import save_file

LAYERS = 14  # enough for a head to read three of them, and to be cheaper than the model
# Checking a guess is cheap only where the weights outweigh the cache, as they do in real models.
SMALL_CACHE = {"num_key_value_heads": 1, "intermediate_size": 320}
SMALL_CACHES = {
    "llama": SMALL_CACHE,
    "qwen3": SMALL_CACHE | {"head_dim": 32},
    "gemma4_donors": SMALL_CACHE | {"head_dim": 32, "global_head_dim": 64},
}
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 16)


def target_changes(name, for_engine):
    """For a model whose logits are compared, or one for which the engine finds that drafts pay."""
    variant = VARIANTS[name]
    # Rounding flips a choice of experts now and then, and each flip causes more in later layers.
    # After 14, half of the tokens have one, also between Transformers' bfloat16 and float32.
    layers = 2 if variant.chooses and not for_engine else LAYERS
    changes = {"num_hidden_layers": layers} | (SMALL_CACHES.get(name, {}) if for_engine else {})
    if types := variant.text_config.get("layer_types"):
        changes["layer_types"] = types[:2] * (layers // 2)
    if "hybrid_override_pattern" in variant.text_config:
        pattern = "M*E" * (layers // 2)
        changes |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return changes


def target_model(name, root, for_engine):
    variant = VARIANTS[name]
    config = variant.config_with(target_changes(name, for_engine))
    changed = dataclasses.replace(variant, config=config)
    with mock.patch.dict(LONG_VARIANTS, {name: changed}):
        return TinyModel(name, root)


def randomize(module, variant):
    torch.manual_seed(1)
    for name, weight in module.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(random_weight(name, weight.shape, variant).bfloat16())
    return module.eval()


def save_folder(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors")
    return folder


def save_gguf(path, arch, keys, tensors):
    writer = gguf.GGUFWriter(path, arch)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    for key, value in keys.items():
        name = key if key.startswith("tokenizer.") else f"{arch}.{key}"
        adders.get(type(value), writer.add_array)(name, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_names(tensors, own, names=NAMES):
    """`own` replaces parts of the names that gguf's map lacks."""

    def translate(name):
        if not any(part in name for part in own):
            return names.get_name(f"model.{name}", try_suffixes=(".weight",))
        for part, spelling in own.items():
            name = name.replace(part, spelling)
        return name.replace("layers.", "blk.")

    return {translate(name): tensor for name, tensor in tensors.items()}


def causal_mask(rows):
    return torch.full((rows, rows), -torch.inf).triu(1)[None, None]


class Head:
    """`files` gives the model and the `--draft` to run, from safetensors or from GGUF."""

    def __init__(self, tiny, root, **settings):
        self.root = Path(root)
        self.tiny = tiny
        self.config = self.tiny.variant.text_config
        self.layers = self.config["num_hidden_layers"]
        self.width = self.config["hidden_size"]
        self.settings = settings
        self.model = self.tiny.model()
        self.text = getattr(self.model.model, "language_model", self.model.model)
        self.outputs = {}  # of the model, by its tokens: every device and container asks again
        self.build()

    def files(self, container):
        return self.safetensors if container == "safetensors" else self.gguf

    def run_model(self, tokens, **options):
        known = tuple(tokens[:-1])
        if known not in self.outputs:
            options |= {"output_hidden_states": True, "use_cache": False}
            self.outputs[known] = self.text(torch.tensor([known]), **options)
        return self.outputs[known]

    def chain(self, states, tokens, guesses):
        """Row p joins token p to state p - 1, with zeros before the first."""
        states = torch.cat([torch.zeros_like(states[:1]), states])
        rows = []
        for count in range(len(guesses)):
            state, logits = self.step(torch.tensor([tokens + guesses[:count]]), states[None])
            states = torch.cat([states, state[0, -1:]])
            rows.append(logits[0, -1])
        return torch.stack(rows)
