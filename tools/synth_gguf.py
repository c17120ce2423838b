#!/usr/bin/env python3
"""Write a GGUF file with the shape of a published model and random weights.

    synth_gguf.py llama-3.1-8b q4_k_m 8b.gguf

Speed depends on shapes and formats, not on what the weights mean, so the file stands in for
the real one in a benchmark, and every engine can be given the same file. It says nothing about
accuracy. Needs numpy only. Prints the bytes that one decoded token must read.
"""

import argparse
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

ALIGNMENT = 32
WEIGHT_STD = 0.02
POOL_BLOCKS = 262_147  # prime, so that rows cut from the pool differ from each other

# name: (ggml type id, weights in a block, bytes in a block)
TYPES = {
    "f32": (0, 1, 4),
    "q4_0": (2, 32, 18),
    "q8_0": (8, 32, 34),
    "q4_k": (12, 256, 144),
    "q6_k": (14, 256, 210),
    "bf16": (30, 1, 2),
    "mxfp4": (39, 32, 17),
}
FILE_TYPES = {"bf16": 32, "q8_0": 7, "q4_0": 2, "q4_k_m": 15, "mxfp4": 38}


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    rope_base: float
    tied: bool = False
    experts: int = 0
    experts_used: int = 0
    delta_heads: int = 0  # the value heads of a recurrent layer


SHAPES = {
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, 1e5, tied=True),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 1e6, tied=True),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 5e5, tied=True),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 5e5),
    "gemma-4-e4b": Shape("gemma4", 42, 2560, 10240, 8, 2, 512, 262144, 1e6, tied=True),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 1.5e5, False, 32, 4),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 1e6, False, 128, 8),
    "qwen3.5-0.8b": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320, 1e7, True, delta_heads=16),
    "qwen3.5-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, 1e7, delta_heads=32),
    "qwen3.5-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 1e7, False, 256, 8, 32
    ),
}
DELTA_KEY_HEADS = 16
DELTA_HEAD_DIM = 128
DELTA_TAPS = 4
DELTA_PERIOD = 4  # the last of each so many layers attends
GEMMA_SLIDING_HEAD_DIM = 256
GEMMA_PER_LAYER_WIDTH = 256
GEMMA_SHARED_LAYERS = 18


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # fastest-moving first, as GGUF stores them
    type: str

    @property
    def size(self) -> int:
        _, weights, block_bytes = TYPES[self.type]
        if self.dims[0] % weights:
            raise SystemExit(f"{self.name}: rows of {self.dims[0]} do not fit {self.type} blocks")
        return int(np.prod(self.dims)) // weights * block_bytes


def matrix_type(mix: str, role: str, layer: int, layers: int) -> str:
    """The per-tensor type that published files of this mix use."""
    if mix == "mxfp4":
        return "mxfp4" if role.endswith("_exps") else "q8_0"
    if mix != "q4_k_m":
        return mix
    eighth = layers // 8
    wide_layer = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    wide = role == "output" or (wide_layer and role.startswith(("attn_v", "attn_qkv", "ffn_down")))
    return "q6_k" if wide else "q4_k"


def gemma_slides(layer: int) -> bool:
    return layer % 6 != 5


def gemma_tensors(s: Shape, mix: str) -> Iterator[Tensor]:
    extra, table_type = GEMMA_PER_LAYER_WIDTH, matrix_type(mix, "output", 0, s.layers)
    yield Tensor("per_layer_token_embd.weight", (extra * s.layers, s.vocab), table_type)
    yield Tensor("per_layer_model_proj.weight", (s.width, extra * s.layers), "bf16")
    yield Tensor("per_layer_proj_norm.weight", (extra,), "f32")
    yield Tensor("rope_freqs.weight", (s.head_dim // 2,), "f32")
    for layer in range(s.layers):
        dim = GEMMA_SLIDING_HEAD_DIM if gemma_slides(layer) else s.head_dim
        norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
        roles: dict[str, tuple[int, ...]] = {norm: (s.width,) for norm in norms} | {
            "attn_q_norm": (dim,),
            "layer_output_scale": (1,),
            "attn_q": (s.width, s.heads * dim),
            "attn_output": (s.heads * dim, s.width),
            "ffn_gate": (s.width, s.ffn),
            "ffn_up": (s.width, s.ffn),
            "ffn_down": (s.ffn, s.width),
            "inp_gate": (s.width, extra),
            "proj": (extra, s.width),
        }
        if layer < s.layers - GEMMA_SHARED_LAYERS:
            kv = (s.width, s.kv_heads * dim)
            roles |= {"attn_k_norm": (dim,), "attn_k": kv, "attn_v": kv}
        for role, dims in roles.items():
            kind = "f32" if len(dims) == 1 else matrix_type(mix, role, layer, s.layers)
            yield Tensor(f"blk.{layer}.{role}.weight", dims, kind)


def qwen35_tensors(s: Shape, mix: str) -> Iterator[Tensor]:
    q, kv, values = s.heads * s.head_dim, s.kv_heads * s.head_dim, s.delta_heads * DELTA_HEAD_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + values
    recurrent = {
        "attn_qkv": (s.width, channels),
        "attn_gate": (s.width, values),
        "ssm_alpha": (s.width, s.delta_heads),
        "ssm_beta": (s.width, s.delta_heads),
        "ssm_conv1d": (DELTA_TAPS, channels),
        "ssm_norm": (DELTA_HEAD_DIM,),
        "ssm_out": (values, s.width),
    }
    attention = {
        "attn_q": (s.width, 2 * q),
        "attn_k": (s.width, kv),
        "attn_v": (s.width, kv),
        "attn_q_norm": (s.head_dim,),
        "attn_k_norm": (s.head_dim,),
        "attn_output": (q, s.width),
    }
    mlp = {"ffn_gate": (s.width, s.ffn), "ffn_up": (s.width, s.ffn), "ffn_down": (s.ffn, s.width)}
    common: dict[str, tuple[int, ...]] = {
        "attn_norm": (s.width,),
        "post_attention_norm": (s.width,),
    }
    if s.experts:
        common |= {"ffn_gate_inp": (s.width, s.experts), "ffn_gate_inp_shexp": (s.width,)}
        common |= {f"{role}_exps": (*dims, s.experts) for role, dims in mlp.items()}
    common |= {f"{role}_shexp" if s.experts else role: dims for role, dims in mlp.items()}
    for layer in range(s.layers):
        attends = (layer + 1) % DELTA_PERIOD == 0
        for role, dims in ((attention if attends else recurrent) | common).items():
            plain = len(dims) == 1 or role in ("ssm_conv1d", "ffn_gate_inp")
            kind = "f32" if plain else matrix_type(mix, role, layer, s.layers)
            yield Tensor(f"blk.{layer}.{role}.weight", dims, kind)
        for name in () if attends else ("ssm_a", "ssm_dt.bias"):
            yield Tensor(f"blk.{layer}.{name}", (s.delta_heads,), "f32")


def tensors(s: Shape, mix: str) -> Iterator[Tensor]:
    q, kv, oss = s.heads * s.head_dim, s.kv_heads * s.head_dim, s.arch == "gpt-oss"
    head_type = matrix_type(mix, "output", 0, s.layers)
    embedding_type = head_type if s.tied else matrix_type(mix, "token_embd", 0, s.layers)
    yield Tensor("token_embd.weight", (s.width, s.vocab), embedding_type)
    yield Tensor("output_norm.weight", (s.width,), "f32")
    if not s.tied:
        yield Tensor("output.weight", (s.width, s.vocab), head_type)
    if s.arch == "gemma4":
        yield from gemma_tensors(s, mix)
        return
    if s.delta_heads:
        yield from qwen35_tensors(s, mix)
        return

    vectors = {"attn_norm": s.width, "post_attention_norm" if oss else "ffn_norm": s.width}
    if s.arch.startswith("qwen3"):
        vectors |= {"attn_q_norm": s.head_dim, "attn_k_norm": s.head_dim}
    if oss:
        vectors["attn_sinks"] = s.heads
    suffix, stack = ("_exps", (s.experts,)) if s.experts else ("", ())
    matrices = {
        "attn_q": (s.width, q),
        "attn_k": (s.width, kv),
        "attn_v": (s.width, kv),
        "attn_output": (q, s.width),
        f"ffn_gate{suffix}": (s.width, s.ffn, *stack),
        f"ffn_up{suffix}": (s.width, s.ffn, *stack),
        f"ffn_down{suffix}": (s.ffn, s.width, *stack),
    }
    if s.experts:
        matrices["ffn_gate_inp"] = (s.width, s.experts)
    for layer in range(s.layers):
        for role, length in vectors.items():
            yield Tensor(f"blk.{layer}.{role}.weight", (length,), "f32")
        for role, dims in matrices.items():
            kind = "f32" if role == "ffn_gate_inp" else matrix_type(mix, role, layer, s.layers)
            yield Tensor(f"blk.{layer}.{role}.weight", dims, kind)
            if oss:
                yield Tensor(f"blk.{layer}.{role}.bias", dims[1:], "f32")


def block_pool(kind: str, rng: np.random.Generator) -> bytes:
    """Valid random blocks whose weights have a mean near 0 and a spread near WEIGHT_STD."""
    if kind in ("f32", "bf16"):
        values = rng.normal(0, WEIGHT_STD, 8_388_617).astype("<f4")
        return (values if kind == "f32" else values.view("<u2")[1::2]).tobytes()
    blocks = rng.integers(0, 256, (POOL_BLOCKS, TYPES[kind][2]), dtype=np.uint8)
    scale = WEIGHT_STD * rng.uniform(0.7, 1.3, (POOL_BLOCKS, 1))
    signed = scale * rng.choice([-1, 1], scale.shape)

    def half(x: np.ndarray) -> np.ndarray:
        return x.astype("<f2").view(np.uint8)

    if kind == "q8_0":
        blocks[:, :2] = half(signed / 74)
    elif kind == "q4_0":
        blocks[:, :2] = half(signed / 4.6)
    elif kind == "q4_k":  # each sub-block's minimum equals its scale, which centres it
        blocks[:, :2], blocks[:, 2:4] = half(scale / 168), half(scale / 168 * 7.5)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    elif kind == "q6_k":
        blocks[:, 208:] = half(scale / 1366)
    else:
        blocks[:, 0] = rng.integers(119, 121, POOL_BLOCKS)
    return blocks.tobytes()


def vocabulary(size: int) -> dict[str, object]:
    """A byte-level BPE vocabulary: 256 bytes, one merge, filler words, two control tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = iter(range(256, 512))
    tokens = [chr(b if b in printable else next(stand_ins)) for b in range(256)] + ["Ġt"]
    tokens += [f"Ġw{i}" for i in range(size - len(tokens) - 2)] + ["<|im_start|>", "<|im_end|>"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * (size - 2) + [3, 3],
        "tokenizer.ggml.merges": ["Ġ t"],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.bos_token_id": size - 2,
        "tokenizer.ggml.eos_token_id": size - 1,
        "tokenizer.chat_template": (
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
            "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        ),
    }


def metadata(name: str, s: Shape, mix: str) -> dict[str, object]:
    keys: dict[str, object] = {
        "block_count": s.layers,
        "context_length": 131072,
        "embedding_length": s.width,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": s.rope_base,
        "rope.dimension_count": s.head_dim,
        "vocab_size": s.vocab,
    }
    if s.experts:
        keys |= {
            "expert_count": s.experts,
            "expert_used_count": s.experts_used,
            "expert_feed_forward_length": s.ffn,
        }
    if s.arch == "gpt-oss":
        keys |= {
            "attention.sliding_window": 128,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        }
    if s.arch == "gemma4":
        per_head = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        keys |= {f"{key}_swa": GEMMA_SLIDING_HEAD_DIM for key in per_head} | {
            "attention.sliding_window": 512,
            "rope.freq_base_swa": 1e4,
            "attention.sliding_window_pattern": [gemma_slides(i) for i in range(s.layers)],
            "attention.shared_kv_layers": GEMMA_SHARED_LAYERS,
            "final_logit_softcapping": 30.0,
            "embedding_length_per_layer_input": GEMMA_PER_LAYER_WIDTH,
        }
    if s.delta_heads:
        keys |= {
            "full_attention_interval": DELTA_PERIOD,
            "ssm.conv_kernel": DELTA_TAPS,
            "ssm.state_size": DELTA_HEAD_DIM,
            "ssm.group_count": DELTA_KEY_HEADS,
            "ssm.time_step_rank": s.delta_heads,
            "ssm.inner_size": s.delta_heads * DELTA_HEAD_DIM,
            "rope.dimension_count": s.head_dim // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
        }
    if s.arch == "qwen35moe":
        keys["expert_shared_feed_forward_length"] = s.ffn
    general = {
        "general.architecture": s.arch,
        "general.name": f"synthetic {name}",
        "general.file_type": FILE_TYPES[mix],
    }
    return general | {f"{s.arch}.{k}": v for k, v in keys.items()} | vocabulary(s.vocab)


def text(value: str) -> bytes:
    data = value.encode()
    return struct.pack("<Q", len(data)) + data


def typed(value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, list):
        if isinstance(value[0], str):
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
        item, code = ("?", 7) if isinstance(value[0], bool) else ("i", 5)
        return struct.pack(f"<IIQ{len(value)}{item}", 9, code, len(value), *value)
    layout, code = {bool: ("<I?", 7), int: ("<II", 4), float: ("<If", 6)}[type(value)]
    return struct.pack(layout, code, value)


def write(out: BinaryIO, keys: dict[str, object], table: list[Tensor]) -> None:
    out.write(b"GGUF" + struct.pack("<IQQ", 3, len(table), len(keys)))
    for key, value in keys.items():
        out.write(text(key) + typed(value))
    offset = 0
    for t in table:
        entry = struct.pack(f"<I{len(t.dims)}QIQ", len(t.dims), *t.dims, TYPES[t.type][0], offset)
        out.write(text(t.name) + entry)
        offset += t.size + -t.size % ALIGNMENT
    out.write(bytes(-out.tell() % ALIGNMENT))

    rng = np.random.default_rng(0)
    pools = {kind: memoryview(block_pool(kind, rng)) for kind in sorted({t.type for t in table})}
    for t in table:
        if t.name == "rope_freqs.weight":  # divisors: only a quarter of the pairs turn
            out.write(np.where(np.arange(t.dims[0]) < t.dims[0] // 4, 1, 1e30).astype("<f4").data)
        elif t.name.endswith("ssm_a"):  # rates of decay
            out.write(rng.uniform(-1, -0.01, t.dims).astype("<f4").data)
        elif "conv" in t.name:
            out.write(rng.normal(0, 0.5, t.dims).astype("<f4").tobytes())
        elif any(part in t.name for part in ("norm", "scale", ".ln", "_ln")):
            out.write(rng.uniform(0.8, 1.2, t.dims).astype("<f4").tobytes())
        else:
            pool, block_bytes, left = pools[t.type], TYPES[t.type][2], t.size
            start = int(rng.integers(len(pool) // block_bytes)) * block_bytes
            while left:
                left -= out.write(pool[start : start + left])
                start = 0
        out.write(bytes(-t.size % ALIGNMENT))


def bytes_per_token(s: Shape, table: list[Tensor]) -> int:
    def share(t: Tensor) -> float:
        if "_exps" in t.name:
            return s.experts_used / s.experts
        is_head = s.tied and t.name == "token_embd.weight"
        return 0 if "token_embd" in t.name and not is_head else 1

    return round(sum(t.size * share(t) for t in table))


def write_tower(out: BinaryIO, text_width: int) -> None:
    """The mmproj of a large Qwen3.5, for a text model of any width."""
    width, inner, blocks, side = 1152, 4304, 27, 16
    layers = {
        "mm.0": (4 * width, 4 * width),
        "mm.2": (4 * width, text_width),
        "v.post_ln": (width,),
    }
    for block in range(blocks):
        own = {"ln1": (width,), "attn_qkv": (width, 3 * width), "attn_out": (width, width)}
        own |= {"ln2": (width,), "ffn_up": (width, inner), "ffn_down": (inner, width)}
        layers |= {f"v.blk.{block}.{role}": dims for role, dims in own.items()}
    table = [
        Tensor("v.patch_embd.weight", (side, side, 3, width), "f32"),
        Tensor("v.patch_embd.weight.1", (side, side, 3, width), "f32"),
        Tensor("v.patch_embd.bias", (width,), "f32"),
        Tensor("v.position_embd.weight", (width, 48 * 48), "f32"),
    ]
    for name, dims in layers.items():
        table.append(Tensor(f"{name}.weight", dims, "bf16" if len(dims) > 1 else "f32"))
        table.append(Tensor(f"{name}.bias", dims[-1:], "f32"))
    keys = {"general.architecture": "clip", "clip.projector_type": "qwen3vl_merger"}
    sizes = {"embedding_length": width, "block_count": blocks, "attention.head_count": 16}
    write(out, {**keys, **{f"clip.vision.{key}": size for key, size in sizes.items()}}, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("mix", choices=FILE_TYPES)
    parser.add_argument("path")
    parser.add_argument("--mmproj", help="also write a vision tower of Qwen3.5's size there")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    table = list(tensors(shape, args.mix))
    with open(args.path, "wb") as out:
        write(out, metadata(args.shape, shape, args.mix), table)
    if args.mmproj:
        with open(args.mmproj, "wb") as out:
            write_tower(out, shape.width)
    print(f"{args.shape} {args.mix}: {bytes_per_token(shape, table)} weight bytes a token")


if __name__ == "__main__":
    main()
