"""The tiny random draft heads that the tests try, and the models that they are made for."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch
from models.drafters.built_in_heads import LayerAfterLast, Mtp, NemotronMtp, StreamsMtp
from models.drafters.head_parts import (
    target_changes,
    target_model,
)
from models.drafters.separate_heads import Assistant, DFlash, Eagle3
from models.tiny_vision import SEERS, TinySeer

DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8}
NORMED = {"norm_before_residual": True, "norm_before_fc": True}
HEADS = {
    "mtp": (Mtp, "qwen3_5_multimodal", {}),
    "mtp_experts": (Mtp, "qwen3_5_moe", {}),
    "mtp_deepseek": (LayerAfterLast, "deepseek_v3", {}),
    "mtp_glm": (LayerAfterLast, "glm4_moe", {}),
    "mtp_nemotron": (NemotronMtp, "nemotron_h_moe", {}),
    "mtp_streams": (StreamsMtp, "qwen4", {}),
    "eagle3": (Eagle3, "llama", {}),
    "eagle3_normed": (Eagle3, "qwen3", NORMED | {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}),
    "dflash": (DFlash, "qwen3_5", {}),
    "dflash2": (DFlash, "llama", DFLASH2),
    "assistant": (Assistant, "gemma4_donors", {}),
}


GGUF_HEADS = [name for name, (kind, *_) in HEADS.items() if hasattr(kind, "gguf")]
# These differ little from one above, so only their logits are compared.
OTHER_HEADS = {
    "mtp_next": (Mtp, "qwen3_next", {}),
    "mtp_glm_flash": (LayerAfterLast, "glm4_moe_lite", {}),
    "eagle3_each_normed": (Eagle3, "llama", {"fc_norm": True, "norm_output": True}),
}


def make_head(name, root, for_engine=False):
    kind, target, settings = (HEADS | OTHER_HEADS)[name]
    with torch.no_grad():
        return kind(target_model(target, root, for_engine), root, **settings)


def make_head_for_images(kind, name, root):
    """The files of a model with a vision tower, and of its head."""
    config = SEERS[name].config
    config = config | {"text_config": config["text_config"] | target_changes(name, for_engine=True)}
    with mock.patch.dict(SEERS, {name: dataclasses.replace(SEERS[name], config=config)}):
        seer = TinySeer(name, root)
    tiny = SimpleNamespace(variant=seer.variant, saved=seer.folder)
    tiny.model = lambda: seer.instantiate(torch.float32)
    with torch.no_grad():
        return kind(tiny, root).files("safetensors")
