#!/usr/bin/env python3
"""Write a GGUF file with the shape of a published model and random weights.

    synth_gguf.py llama-3.1-8b q4_k_m 8b.gguf

Speed depends on shapes and formats, not on what the weights mean, so the file stands in for
the real one in a benchmark, and every engine can be given the same file. It says nothing about
accuracy. Needs numpy only. Prints the bytes that one decoded token must read.
"""

import argparse
import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from synth_models import FILE_TYPES, SHAPES, TYPES, Shape, Tensor, metadata, tensors

ALIGNMENT = 32
WEIGHT_STD = 0.02
POOL_BLOCKS = 262_147  # prime, so that rows cut from the pool differ from each other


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
    elif kind == "q5_0":
        blocks[:, :2] = half(signed / 9.2)
    elif kind == "q4_k":  # each sub-block's minimum equals its scale, which centres it
        blocks[:, :2], blocks[:, 2:4] = half(scale / 168), half(scale / 168 * 7.5)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    elif kind == "q6_k":
        blocks[:, 208:] = half(scale / 1366)
    else:
        blocks[:, 0] = rng.integers(119, 121, POOL_BLOCKS)
    return blocks.tobytes()


def text(value: str) -> bytes:
    data = value.encode()
    return struct.pack("<Q", len(data)) + data


def typed(value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, np.ndarray):  # of 64-bit integers
        return struct.pack("<IIQ", 9, 10, len(value)) + value.tobytes()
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
        elif "conv1d" in t.name:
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


def write_adapter(out: BinaryIO, s: Shape, model: list[Tensor], rank: int) -> None:
    roles = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    table = []
    for t in model:
        if t.name.endswith(tuple(f".{role}.weight" for role in roles)):
            table.append(Tensor(f"{t.name}.lora_a", (t.dims[0], rank), "bf16"))
            table.append(Tensor(f"{t.name}.lora_b", (rank, t.dims[1]), "bf16"))
    keys = {"general.architecture": s.arch, "general.type": "adapter", "adapter.type": "lora"}
    write(out, {**keys, "adapter.lora.alpha": float(rank)}, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("mix", choices=FILE_TYPES)
    parser.add_argument("path")
    parser.add_argument("--mmproj", help="also write a vision tower of Qwen3.5's size there")
    parser.add_argument("--layers", type=int, help="write only so many, for a quick look")
    parser.add_argument("--lora-rank", type=int, help="write only an adapter, of this rank")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    if args.layers is not None:
        if not 1 <= args.layers <= shape.layers:
            parser.error(f"--layers must be from 1 to {shape.layers}")
        shape = replace(shape, layers=args.layers)
    table = list(tensors(shape, args.mix))
    with open(args.path, "wb") as out:
        if args.lora_rank:
            return write_adapter(out, shape, table, args.lora_rank)
        write(out, metadata(args.shape, shape, args.mix), table)
    if args.mmproj:
        with open(args.mmproj, "wb") as out:
            write_tower(out, shape.width)
    print(f"{args.shape} {args.mix}: {bytes_per_token(shape, table)} weight bytes a token")


if __name__ == "__main__":
    main()
