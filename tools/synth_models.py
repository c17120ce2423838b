"""The shapes of published models, as the tensors and keys of their GGUF files."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# name: (ggml type id, weights in a block, bytes in a block)
TYPES = {
    "f32": (0, 1, 4),
    "q4_0": (2, 32, 18),
    "q5_0": (6, 32, 22),
    "q8_0": (8, 32, 34),
    "q4_k": (12, 256, 144),
    "q6_k": (14, 256, 210),
    "bf16": (30, 1, 2),
    "mxfp4": (39, 32, 17),
}
FILE_TYPES = {"bf16": 32, "q8_0": 7, "q4_0": 2, "q4_k_m": 15, "mxfp4": 38}
SMALL_BLOCKS = {"q4_k": "q5_0", "q6_k": "q8_0"}  # for rows that are no multiple of 256
UNQUANTIZED = {"gate_inp": "f32", "conv1d": "f32", "norm": "f32", "ssm_a": "f32", "ssm_d": "f32"}
UNQUANTIZED |= {"indexer.q_proj": "bf16", "indexer.k_proj": "bf16"}

Roles = dict[str, tuple[int, ...]]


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
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 1536, 20, 1, 256, 154880, 1e6, False, 64, 4),
    "nemotron-3-nano": Shape(
        "nemotron_h_moe", 52, 2688, 1856, 32, 2, 128, 131072, 1e4, False, 128, 6
    ),
    # No published model: Qwen3.5 35B with Qwen4's additions, and a small n-gram table.
    "qwen4-35b-a3b": Shape("qwen4exp", 40, 2048, 512, 16, 2, 256, 248320, 1e7, False, 256, 8, 32),
}
DELTA_KEY_HEADS = 16
DELTA_HEAD_DIM = 128
DELTA_TAPS = 4
DELTA_PERIOD = 4  # the last of each so many layers attends
GEMMA_SLIDING_HEAD_DIM = 256
GEMMA_PER_LAYER_WIDTH = 256
GEMMA_SHARED_LAYERS = 18
GLM_QUERY_RANK, GLM_LATENT, GLM_ROPED, GLM_DENSE_FFN = 768, 512, 64, 10240
NEMOTRON_LAYERS = (
    "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"  # Mamba, experts, attention
)
MAMBA_HEADS, MAMBA_INNER, MAMBA_GROUPS, MAMBA_STATE, MAMBA_TAPS = 64, 4096, 8, 128, 4
STREAMS, STREAM_RANK = 4, 320
INDEX_HEADS, INDEX_DIM = 4, 128
NGRAM_LAYER, NGRAM_HEADS, NGRAM_ROWS, NGRAM_TAPS = 1, 16, 100_003, 4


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


def layer_tensors(s: Shape, mix: str, layer: int | None, roles: Roles) -> Iterator[Tensor]:
    for role, dims in roles.items():
        kind = matrix_type(mix, role, layer or 0, s.layers)
        if dims[0] % 256:
            kind = SMALL_BLOCKS.get(kind, kind)
        kind = next((own for end, own in UNQUANTIZED.items() if role.endswith(end)), kind)
        name = role if role.endswith((".bias", "ssm_a", "ssm_d")) else f"{role}.weight"
        prefix = "" if layer is None else f"blk.{layer}."
        yield Tensor(prefix + name, dims, "f32" if len(dims) == 1 or ".bias" in role else kind)


def mlp(s: Shape, inner: int, suffix: str = "") -> Roles:
    stack = (s.experts,) if suffix == "_exps" else ()
    inputs = ("up",) if s.arch == "nemotron_h_moe" else ("gate", "up")
    roles: Roles = {f"ffn_{role}{suffix}": (s.width, inner, *stack) for role in inputs}
    return roles | {f"ffn_down{suffix}": (inner, s.width, *stack)}


def experts(s: Shape, shared: int) -> Roles:
    router: Roles = {"ffn_gate_inp": (s.width, s.experts)}
    router |= {"ffn_gate_inp_shexp": (s.width,)} if s.delta_heads else {}
    router |= {} if s.delta_heads else {"exp_probs_b.bias": (s.experts,)}
    return router | mlp(s, s.ffn, "_exps") | mlp(s, shared, "_shexp")


def plain_attention(s: Shape) -> Roles:
    q, kv = s.heads * s.head_dim, (s.width, s.kv_heads * s.head_dim)
    return {"attn_q": (s.width, q), "attn_k": kv, "attn_v": kv, "attn_output": (q, s.width)}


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
        roles: Roles = {norm: (s.width,) for norm in norms} | {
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
        yield from layer_tensors(s, mix, layer, roles)


def qwen35_mixer(s: Shape, layer: int) -> Roles:
    if (layer + 1) % DELTA_PERIOD == 0:
        norms: Roles = {"attn_q_norm": (s.head_dim,), "attn_k_norm": (s.head_dim,)}
        return plain_attention(s) | norms | {"attn_q": (s.width, 2 * s.heads * s.head_dim)}
    values = s.delta_heads * DELTA_HEAD_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + values
    return {
        "attn_qkv": (s.width, channels),
        "attn_gate": (s.width, values),
        "ssm_alpha": (s.width, s.delta_heads),
        "ssm_beta": (s.width, s.delta_heads),
        "ssm_conv1d": (DELTA_TAPS, channels),
        "ssm_norm": (DELTA_HEAD_DIM,),
        "ssm_out": (values, s.width),
        "ssm_a": (s.delta_heads,),
        "ssm_dt.bias": (s.delta_heads,),
    }


def qwen35_layer(s: Shape, layer: int) -> Roles:
    norms: Roles = {"attn_norm": (s.width,), "post_attention_norm": (s.width,)}
    return qwen35_mixer(s, layer) | norms | (experts(s, s.ffn) if s.experts else mlp(s, s.ffn))


def stream_mixer(s: Shape, name: str, down: str = "down", gates: int = 0) -> Roles:
    wide = STREAMS * s.width
    return {
        f"{name}_norm": (wide,),
        f"{name}_{down}": (wide, STREAM_RANK + gates),
        f"{name}_up": (STREAM_RANK, wide),
    }


def qwen4_layer(s: Shape, layer: int) -> Roles:
    roles, wide = qwen35_mixer(s, layer) | experts(s, s.ffn), STREAMS * s.width
    for name in ("hc_attn", "hc_ffn"):
        roles |= stream_mixer(s, name, "down_inject", STREAMS)
    if "attn_q" in roles:
        roles |= {"indexer.q_proj": (s.width, INDEX_HEADS * INDEX_DIM)}
        roles |= {"indexer.k_proj": (s.width, INDEX_DIM)}
        roles |= {"indexer.q_norm": (INDEX_DIM,), "indexer.k_norm": (INDEX_DIM,)}
    else:  # llama.cpp's converter joins the matrices that read the same input
        roles["attn_qkv_gate"] = (s.width, roles.pop("attn_qkv")[1] + roles.pop("attn_gate")[1])
        roles["ssm_beta_alpha"] = (s.width, roles.pop("ssm_beta")[1] + roles.pop("ssm_alpha")[1])
    if layer == NGRAM_LAYER:
        roles |= {"ple_key": (s.width, wide), "ple_value": (s.width, s.width)}
        roles |= {"ple_conv1d": (NGRAM_TAPS, wide)}
        roles |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
    return roles


def glm_layer(s: Shape, layer: int) -> Roles:
    roles: Roles = {
        "attn_norm": (s.width,),
        "attn_q_a": (s.width, GLM_QUERY_RANK),
        "attn_q_a_norm": (GLM_QUERY_RANK,),
        "attn_q_b": (GLM_QUERY_RANK, s.heads * s.head_dim),
        "attn_kv_a_mqa": (s.width, GLM_LATENT + GLM_ROPED),
        "attn_kv_a_norm": (GLM_LATENT,),
        "attn_k_b": (s.head_dim - GLM_ROPED, GLM_LATENT, s.heads),
        "attn_v_b": (GLM_LATENT, s.head_dim, s.heads),
        "attn_output": (s.heads * s.head_dim, s.width),
        "ffn_norm": (s.width,),
    }
    return roles | (experts(s, s.ffn) if layer else mlp(s, GLM_DENSE_FFN))


def nemotron_layer(s: Shape, layer: int) -> Roles:
    channels = MAMBA_INNER + 2 * MAMBA_GROUPS * MAMBA_STATE
    mamba: Roles = {
        "ssm_in": (s.width, MAMBA_INNER + channels + MAMBA_HEADS),
        "ssm_conv1d": (MAMBA_TAPS, channels),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (MAMBA_HEADS,),
        "ssm_a": (1, MAMBA_HEADS),
        "ssm_d": (1, MAMBA_HEADS),
        "ssm_norm": (MAMBA_INNER // MAMBA_GROUPS, MAMBA_GROUPS),
        "ssm_out": (MAMBA_INNER, s.width),
    }
    mixers = {"M": mamba, "E": experts(s, 2 * s.ffn), "*": plain_attention(s)}
    return {"attn_norm": (s.width,), **mixers[NEMOTRON_LAYERS[layer]]}


def plain_layer(s: Shape, _: int) -> Roles:
    oss = s.arch == "gpt-oss"
    roles = plain_attention(s) | mlp(s, s.ffn, "_exps" if s.experts else "")
    if s.experts:
        roles["ffn_gate_inp"] = (s.width, s.experts)
    if oss:
        roles |= {f"{role}.bias": dims[1:] for role, dims in roles.items()}
        roles["attn_sinks"] = (s.heads,)
    if s.arch.startswith("qwen3"):
        roles |= {"attn_q_norm": (s.head_dim,), "attn_k_norm": (s.head_dim,)}
    second_norm = "post_attention_norm" if oss else "ffn_norm"
    return {"attn_norm": (s.width,), second_norm: (s.width,), **roles}


LAYERS = {"qwen35": qwen35_layer, "qwen35moe": qwen35_layer, "qwen4exp": qwen4_layer}
LAYERS |= {"deepseek2": glm_layer, "nemotron_h_moe": nemotron_layer}


def tensors(s: Shape, mix: str) -> Iterator[Tensor]:
    head_type = matrix_type(mix, "output", 0, s.layers)
    roles: Roles = {"token_embd": (s.width, s.vocab), "output_norm": (s.width,)}
    if s.tied:
        yield Tensor("token_embd.weight", roles.pop("token_embd"), head_type)
    else:
        roles["output"] = (s.width, s.vocab)
    if s.arch == "qwen4exp":
        del roles["output_norm"]
        roles |= stream_mixer(s, "output_hc")
        roles["per_layer_token_embd"] = (s.width // NGRAM_HEADS, NGRAM_HEADS * NGRAM_ROWS)
    yield from layer_tensors(s, mix, None, roles)
    if s.arch == "gemma4":
        yield from gemma_tensors(s, mix)
        return
    for layer in range(s.layers):
        yield from layer_tensors(s, mix, layer, LAYERS.get(s.arch, plain_layer)(s, layer))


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


def glm_keys(s: Shape) -> dict[str, object]:
    return {
        "feed_forward_length": GLM_DENSE_FFN,
        "leading_dense_block_count": 1,
        "attention.key_length": GLM_LATENT + GLM_ROPED,
        "attention.value_length": GLM_LATENT,
        "attention.key_length_mla": s.head_dim,
        "attention.value_length_mla": s.head_dim,
        "attention.q_lora_rank": GLM_QUERY_RANK,
        "attention.kv_lora_rank": GLM_LATENT,
        "rope.dimension_count": GLM_ROPED,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
        "expert_gating_func": 2,
    }


def nemotron_keys(s: Shape) -> dict[str, object]:
    kinds = NEMOTRON_LAYERS[: s.layers]
    return {
        "feed_forward_length": [s.ffn * (kind == "E") for kind in kinds],
        "attention.head_count_kv": [s.kv_heads * (kind == "*") for kind in kinds],
        "attention.layer_norm_epsilon": 1e-5,
        "rope.scaling.finetuned": False,
        "ssm.conv_kernel": MAMBA_TAPS,
        "ssm.state_size": MAMBA_STATE,
        "ssm.group_count": MAMBA_GROUPS,
        "ssm.inner_size": MAMBA_INNER,
        "ssm.time_step_rank": MAMBA_HEADS,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 2 * s.ffn,
        "expert_weights_scale": 2.5,
        "expert_weights_norm": True,
    }


def qwen4_keys(s: Shape) -> dict[str, object]:
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": STREAM_RANK,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * ((i + 1) % DELTA_PERIOD == 0) for i in range(s.layers)],
        "embedding_length_per_layer_input": s.width // NGRAM_HEADS,
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": NGRAM_HEADS // 2,
        "ple.conv_kernel": NGRAM_TAPS,
        "ple.eos_token_id": s.vocab - 1,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], "<u8"),
        "ple.head_offsets": np.arange(NGRAM_HEADS, dtype="<u8") * NGRAM_ROWS,
        "ple.head_vocab_sizes": np.full(NGRAM_HEADS, NGRAM_ROWS, "<u8"),
    }


OWN_KEYS = {"deepseek2": glm_keys, "nemotron_h_moe": nemotron_keys, "qwen4exp": qwen4_keys}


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
    if s.delta_heads and s.experts:
        keys["expert_shared_feed_forward_length"] = s.ffn
    if s.arch in OWN_KEYS:
        keys |= OWN_KEYS[s.arch](s)
    general = {
        "general.architecture": s.arch,
        "general.name": f"synthetic {name}",
        "general.file_type": FILE_TYPES[mix],
    }
    return general | {f"{s.arch}.{k}": v for k, v in keys.items()} | vocabulary(s.vocab)
