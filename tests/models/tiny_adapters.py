"""Makes random LoRA adapters for tiny models, with peft."""

import warnings
from functools import cached_property

import gguf
import peft
import torch
from models.comparison import Oracle, logprobs
from models.tiny_gguf import ARCHITECTURES, laid_out
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

# Towers, the head, a projection that lanner folds into attention, and one that peft refuses.
LEFT_ALONE = ("vision", "visual", "projector", "lm_head", "kv_b_proj", "mixer.out_proj")


def projections(model, variant):
    left_alone = LEFT_ALONE
    if variant.has_experts and not model.config.model_type.startswith(("qwen3_5", "gemma4")):
        left_alone += ("gate", "up_proj", "down_proj")  # peft takes these for the routed experts'
    kinds = (torch.nn.Linear, Conv1D)
    found = [name for name, module in model.named_modules() if type(module) in kinds]
    return [name for name in found if not any(part in name for part in left_alone)]


class TinyAdapter:
    """By default it changes every projection by a third. Its weights are exact in bfloat16."""

    def __init__(self, tiny, folder, seed=0, **settings):
        self.tiny, self.folder = tiny, folder
        base = tiny.model()
        everything = "|".join(
            projections(base, tiny.variant)
        )  # a pattern, which peft takes as it is
        settings = {"r": 4, "lora_alpha": 6, "target_modules": everything} | settings
        with warnings.catch_warnings(action="ignore"):
            model = peft.get_peft_model(base, peft.LoraConfig(**settings))
            torch.manual_seed(seed)
            for name, weight in model.named_parameters():
                if ".lora_A." in name or ".lora_B." in name:
                    deviation = weight.shape[-1] ** -0.5 * (0.25 if "lora_B" in name else 1)
                    weight.data = (deviation * torch.randn(weight.shape)).bfloat16().float()
            model.save_pretrained(folder)

    def model(self, base):
        """As a user would load it, onto a model of Transformers."""
        with warnings.catch_warnings(action="ignore"):
            return peft.PeftModel.from_pretrained(base, self.folder, autocast_adapter_dtype=False)

    def oracle(self, tokens):
        models = (self.model(self.tiny.model(dtype)) for dtype in (torch.float32, torch.bfloat16))
        return Oracle(*(logprobs(model, tokens) for model in models), self.tiny.variant.chooses)

    @cached_property
    def gguf(self):
        """As llama.cpp's converter writes it, for a family whose layout moves only rows."""
        path, variant = self.folder / "adapter.gguf", self.tiny.variant
        family = variant.text_config["model_type"]
        arch = ARCHITECTURES.get(family, family)
        names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[arch], 16)
        writer = gguf.GGUFWriter(path, arch)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32(
            "adapter.lora.alpha", peft.LoraConfig.from_pretrained(self.folder).lora_alpha
        )
        for key, weight in load_file(self.folder / "adapter_model.safetensors").items():
            module, half = key.removeprefix("base_model.model.").split(".lora_")
            if half == "B.weight":
                [(_, weight)] = laid_out(arch, variant, module + ".weight", weight)
            name = f"{names.get_name(module)}.weight.lora_{half[0].lower()}"
            writer.add_tensor(name, weight.contiguous().half().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
