"""Small model files, written by each format's own package."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

EMBEDDING = "model.embed_tokens.weight"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": 8,
}
TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel"},
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, shape).astype(np.float32)


def random_blocks(kind, rows=64, cols=512):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(kind).integers(0, 256, (rows, cols // weights * size), np.uint8)


def write_folder(path, tensors=None, **config):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(CONFIG | config))
    (path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    save_file(tensors or {EMBEDDING: normal(8, 256)}, path / "model.safetensors")
    return path


def write_shards(path, shards):
    """Replaces a folder's weights by {file name: tensors}."""
    (path / "model.safetensors").unlink()
    for name, tensors in shards.items():
        save_file(tensors, path / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return path


def write_gguf(path, tensors=None, architecture="llama", add_keys=None, **options):
    """A tensor is an array, or its raw bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(1)
    writer.add_embedding_length(256)
    writer.add_head_count(4)
    if add_keys:
        add_keys(writer)
    for name, tensor in ({"token_embd.weight": normal(8, 256)} | (tensors or {})).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
