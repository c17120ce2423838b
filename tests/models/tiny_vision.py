"""Tiny random models with vision towers, and what Transformers makes of a chat with images."""

import copy
import importlib
import json
import math
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
import transformers
from models.comparison import Oracle
from models.tiny_models import END, random_weight
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from models import variants

# Two newlines are one token, so that an image's own can merge with the template's.
PLAIN = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
SPECIAL = [END, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<start_of_image>"]
SPECIAL += ["<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>", "[IMG]"]
SPECIAL += ["[IMG_BREAK]", "[IMG_END]", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
ID = {token: i for i, token in enumerate(PLAIN + SPECIAL)}
TEMPLATE = (
    "{% for message in messages %}{{ message.role + '\\n' }}{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|end|>' }}{% endfor %}{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
BLOCKS = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
BLOCKS |= {"num_hidden_layers": 2, "num_attention_heads": 3}


@dataclass(frozen=True)
class Seer:
    config: dict
    written: str  # by the template, for an image
    processor: str
    image_processor: str
    settings: dict  # of the image processor
    arguments: dict = field(default_factory=dict)  # of the processor
    named_tokens: dict = field(default_factory=dict)


def qwen(model_type, text, **vision):
    sections = {"mrope_section": [2, 3, 2], "rope_type": "default", "rope_theta": 30.0}
    text = text | {"model_type": f"{model_type}_text"}
    text["rope_parameters"] = text.get("rope_parameters", {}) | sections
    text.pop("rope_theta", None)
    tower = {"depth": 3, "hidden_size": 48, "intermediate_size": 80, "num_heads": 3}
    tower |= {"patch_size": 4, "num_position_embeddings": 49, "out_hidden_size": 64}
    return Seer(
        {"model_type": model_type, "text_config": text, "vision_config": tower | vision}
        | {"image_token_id": ID["<|image_pad|>"], "vision_start_token_id": ID["<|vision_start|>"]},
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen3VLProcessor",
        "Qwen2VLImageProcessorPil",
        LEVELS | {"patch_size": 4, "size": {"shortest_edge": 800, "longest_edge": 5000}},
        {"video_processor": None},
    )


def gemma4(model_type, text, vision, **settings):
    return Seer(
        {"model_type": model_type, "text_config": text, "vision_config": vision}
        | {"image_token_id": ID["<|image|>"]},
        "<|image|>",
        "Gemma4Processor",
        "Gemma4ImageProcessorPil",
        {"patch_size": 4, "max_soft_tokens": 70} | settings,
        {"video_processor": None, "feature_extractor": None},
        {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
        | dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "[IMG]"),
    )


GEMMA4_TOWER = BLOCKS | {"head_dim": 24, "num_key_value_heads": 3, "position_embedding_size": 220}
PIXTRAL = {"model_type": "pixtral", "hidden_act": "silu", "num_hidden_layers": 3, "image_size": 64}
BIDIRECTIONAL = variants.GEMMA4 | {"use_bidirectional_attention": "vision"}
SEERS = {
    "smolvlm": Seer(
        {"model_type": "idefics3", "text_config": variants.LLAMA, "scale_factor": 2}
        | {"vision_config": BLOCKS | {"image_size": 24}, "image_token_id": ID["<image>"]},
        "<image>",
        "Idefics3Processor",
        "Idefics3ImageProcessorPil",
        LEVELS | {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}},
        {"image_seq_len": 9},
    ),
    # Its heads are as wide as the published ones.
    "qwen3_5": qwen("qwen3_5", variants.QWEN3_5, depth=1, hidden_size=144, num_heads=2),
    "qwen3_vl": qwen(
        "qwen3_vl", variants.QWEN3 | {"head_dim": 16}, deepstack_visual_indexes=[0, 2]
    ),
    "qwen3_vl_moe": qwen("qwen3_vl_moe", variants.QWEN3_MOE, deepstack_visual_indexes=[1]),
    # Its images are longer than its indexer's budget, and are part of its n-grams.
    "qwen4_exp": qwen("qwen4_exp", variants.VARIANTS["qwen4_exp"].config, depth=1),
    "qwen4": qwen(
        "qwen4", variants.VARIANTS["qwen4"].config | {"output_gate_type": "sigmoid"}, depth=1
    ),
    "gemma3": Seer(
        {"model_type": "gemma3", "vision_config": BLOCKS | {"image_size": 48}}
        | {"text_config": variants.GEMMA3}
        | {"mm_tokens_per_image": 36, "image_token_index": ID["<image_soft_token>"]},
        "<start_of_image>",
        "Gemma3Processor",
        "Gemma3ImageProcessorPil",
        LEVELS | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
        {"image_seq_length": 36},
        {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>"}
        | {"eoi_token": "<end_of_image>"},
    ),
    "gemma4_donors": gemma4(
        "gemma4", variants.GEMMA4_DONORS, GEMMA4_TOWER | {"use_clipped_linears": True}
    ),
    "gemma4": gemma4(
        "gemma4",
        BIDIRECTIONAL | {"layer_types": [variants.FULL, variants.SLIDING, variants.FULL]},
        GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4_unified": gemma4(
        "gemma4_unified",
        # Transformers masks its images in two ways, which agree if they fit in the window and only
        # the last layer is full.
        variants.VARIANTS["gemma4_unified"].config | {"sliding_window": 80},
        {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
        # Its own processor needs torchvision. This one makes the same large patches.
        patch_size=12,
        pooling_kernel_size=1,
    ),
    "mistral3": Seer(
        {"model_type": "mistral3", "image_token_index": ID["[IMG]"], "tie_word_embeddings": False}
        | {"text_config": variants.VARIANTS["ministral3"].text_config}
        | {"vision_config": BLOCKS | PIXTRAL},
        "[IMG]",
        "PixtralProcessor",
        "PixtralImageProcessorPil",
        LEVELS | {"patch_size": 4, "size": {"longest_edge": 64}},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
}


def with_published_sizes(seer):
    """An mmproj does not state the least and most pixels of a Qwen's image."""
    config = seer.config | {"vision_config": seer.config["vision_config"] | {"patch_size": 16}}
    size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    return replace(seer, config=config, settings=LEVELS | {"patch_size": 16, "size": size})


PUBLISHED_SIZES = {
    f"{name}_published": with_published_sizes(SEERS[name])
    for name in ("qwen3_5", "qwen3_vl", "qwen3_vl_moe", "qwen4_exp")
}


# Drafts pay only for a model that costs much more than they do.
DEEP = {"qwen3_5_deep": qwen("qwen3_5", variants.QWEN3_5 | {"num_hidden_layers": 16}, depth=1)}


def tower_weight(name, shape, is_gemma4):
    """Small clamps bite, and every other weight is far from its neutral value."""
    noise = torch.randn(shape)
    if name.endswith(("_min", "_max")):
        return (1 + torch.rand(shape)) * (1 if name.endswith("_max") else -0.7)
    if name.endswith("bias"):
        return 0.3 * noise
    if len(shape) == 1:
        gain = (1 + 0.25 * noise) * (0.3 if is_gemma4 and "q_norm" in name else 1)
        return gain - 1 if "soft_emb_norm" in name else gain
    if "pos" in name:
        return 0.5 * noise
    return noise * math.prod(shape[1:]) ** -0.5


def processor_class(name):
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # It needs torchvision only to import a function that Pillow's processor has too.
    home = "transformers.models.pixtral."
    with_pillow = importlib.import_module(home + "image_processing_pil_pixtral")
    sys.modules.setdefault(home + "image_processing_pixtral", with_pillow)
    return importlib.import_module(home + "processing_pixtral").PixtralProcessor


class TinySeer:
    def __init__(self, name, root):
        self.seer = (SEERS | PUBLISHED_SIZES | DEEP)[name]
        self.folder = Path(root) / name
        model = self.instantiate(torch.bfloat16)
        self.weights = model.state_dict()
        self.variant = variants.Variant(self.seer.config)
        torch.manual_seed(0)
        for key, weight in self.weights.items():
            if not weight.is_floating_point():
                continue
            if any(part in key for part in ("language_model", "text_model", "lm_head")):
                weight.copy_(random_weight(key, weight.shape, self.variant))
            else:
                weight.copy_(tower_weight(key, weight.shape, name.startswith("gemma4")))
        model.save_pretrained(self.folder)
        self.processor = self.make_processor()

    def instantiate(self, dtype):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(self.seer.config))
        make = transformers.AutoModelForImageTextToText.from_config
        return make(config, dtype=dtype, attn_implementation="eager").eval()

    def make_processor(self):
        pieces = Tokenizer(models.BPE({token: ID[token] for token in PLAIN}, [("Ċ", "Ċ")]))
        pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pieces.decoder = decoders.ByteLevel()
        pieces.add_special_tokens(SPECIAL)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=pieces, pad_token=END, extra_special_tokens=self.seer.named_tokens
        )
        tokenizer.chat_template = TEMPLATE.replace("IMAGE", self.seer.written)
        tokenizer.save_pretrained(self.folder)
        images = getattr(transformers, self.seer.image_processor)(**self.seer.settings)
        if "Gemma4" in self.seer.processor:
            both = {"image_processor": json.loads(images.to_json_string())}
            (self.folder / "processor_config.json").write_text(json.dumps(both))
        else:
            images.save_pretrained(self.folder)
        kind = processor_class(self.seer.processor)
        with mock.patch.object(kind, "check_argument_for_proper_class"):  # there is no video's
            return kind(image_processor=images, tokenizer=tokenizer, **self.seer.arguments)

    def inputs(self, images, question):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        return self.processor(text=[text], images=[images], return_tensors="pt")

    def oracle(self, inputs, reply):
        rows = []
        for dtype in (torch.float32, torch.bfloat16):
            model = self.instantiate(dtype)
            model.load_state_dict(self.weights)
            rows.append(reply_logprobs(model, inputs, reply))
        return Oracle(*rows, self.variant.chooses)


@torch.no_grad()
def reply_logprobs(model, inputs, reply):
    """Of each token of a reply to the processor's `inputs`."""
    given = {}
    for key, value in inputs.items():
        if key == "input_ids":
            given[key] = torch.cat([value, torch.tensor([reply[:-1]])], 1)
        elif key.endswith("token_type_ids"):
            given[key] = torch.nn.functional.pad(value, (0, len(reply) - 1))
        elif key != "attention_mask" and not key.startswith("num_"):
            given[key] = value.to(model.dtype) if value.is_floating_point() else value
    logits = model(**given, use_cache=False).logits[0, -len(reply) :]
    return logits.float().log_softmax(-1)[range(len(reply)), reply].numpy()
