"""A Llama that loads in an instant, for tests of the command line and the server.

Its tokens are single bytes, ChatML's markers, and any further `words`.
"""

import json

import numpy as np
from safetensors.numpy import save_file

MARKERS = ["<|im_start|>", "<|im_end|>"]
END_TOKEN = 257
FIRST_WORD = 258
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WIDTH, KV_WIDTH, MLP_WIDTH, LAYERS = 64, 32, 128, 2


def _spell(data):
    """As byte-level BPE writes bytes: the unprintable ones move past U+0100."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def _tokenizer(words):
    names = [_spell([byte]) for byte in range(256)] + MARKERS + [_spell(w.encode()) for w in words]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    return {
        "added_tokens": [
            {"id": names.index(marker), "content": marker, "special": True} for marker in MARKERS
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {name: i for i, name in enumerate(names)}, "merges": []},
    }


def toy_weights(vocabulary=FIRST_WORD, scale=0.2):
    shapes = {"model.embed_tokens": (vocabulary, WIDTH), "lm_head": (vocabulary, WIDTH)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        shapes |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"}
        shapes |= {f"{layer}.self_attn.{name}_proj": (KV_WIDTH, WIDTH) for name in "kv"}
        shapes |= {f"{layer}.mlp.{name}_proj": (MLP_WIDTH, WIDTH) for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (WIDTH, MLP_WIDTH)
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, scale, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(WIDTH) for name in norms}
    return {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}


def write_toy_model(folder, *, template=CHATML, words=(), weights=None, **config):
    folder.mkdir(exist_ok=True)
    vocabulary = FIRST_WORD + len(words)
    files = {
        "config.json": {
            "model_type": "llama",
            "hidden_size": WIDTH,
            "intermediate_size": MLP_WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": vocabulary,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "eos_token_id": END_TOKEN,
            **config,
        },
        "tokenizer.json": _tokenizer(words),
        "tokenizer_config.json": {"eos_token": MARKERS[1], "chat_template": template},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(weights or toy_weights(vocabulary), folder / "model.safetensors")
    return folder


def write_toy_adapter(folder, rank):
    """A LoRA of every projection, as peft saves one. Each rank gives other values."""
    folder.mkdir(exist_ok=True)
    random, halves = np.random.default_rng(rank), {}
    for name, weight in toy_weights().items():
        if "_proj" not in name:
            continue
        module = "base_model.model." + name.removesuffix(".weight")
        for half, shape in ("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank)):
            halves[f"{module}.lora_{half}.weight"] = random.normal(0, 0.1, shape).astype(np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(halves, folder / "adapter_model.safetensors")
    return folder


def chatml_tokens(*messages):
    """The prompt of these (role, text) messages."""
    tokens = []
    for role, text in messages:
        tokens += [256, *f"{role}\n{text}".encode(), END_TOKEN, *b"\n"]
    return [*tokens, 256, *b"assistant\n"]
