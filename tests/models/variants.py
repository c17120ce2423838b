"""The configs of the tiny models, spelt as published checkpoints spell them."""

import math
from dataclasses import dataclass, field

VOCABULARY = 301
WINDOW = 24
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@dataclass(frozen=True)
class Variant:
    config: dict
    gguf: bool = True  # whether tiny_gguf.py can write it
    mxfp4: bool = False
    post_norm_gain: float = 1  # of the blocks' outputs, in Gemma
    gguf_keys: dict = field(default_factory=dict)  # that llama.cpp's converter adds for the family
    interleaves_rope: bool = False  # whether that converter reorders Q and K as it does Llama's
    mistakes: dict = field(default_factory=dict)  # wrong config values, each of which must show

    @property
    def text_config(self):
        return self.config.get("text_config", self.config)

    def config_with(self, changes):
        text = self.text_config | changes
        return self.config | {"text_config": text} if "text_config" in self.config else text

    @property
    def has_experts(self):
        return any("experts" in key and value for key, value in self.text_config.items())

    @property
    def chooses(self):
        """Whether it makes a choice that any rounding can flip."""
        return self.has_experts or "indexer_budget" in self.text_config


COMMON = {"vocab_size": VOCABULARY, "bos_token_id": VOCABULARY - 1, "eos_token_id": VOCABULARY - 1}
DECODER = COMMON | {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
}
LLAMA = DECODER | {"model_type": "llama", "rope_theta": 500.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
MINISTRAL3_ROPE = YARN | {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.7,
}
PHI3 = LLAMA | {"model_type": "phi3", "pad_token_id": None, "original_max_position_embeddings": 64}
SMOLLM3 = LLAMA | {"model_type": "smollm3", "pad_token_id": None}
QWEN2 = DECODER | {"model_type": "qwen2", "rope_theta": 2000.0, "sliding_window": WINDOW}
QWEN3 = DECODER | {"model_type": "qwen3", "rope_theta": 3000.0, "head_dim": 128}
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "head_dim": 32,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
}
QWEN3_5 = DECODER | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
QWEN3_5_MOE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 128,
}
QWEN4_PARTS = {"hc_count": 3, "hc_lowrank": 32, "indexer_n_heads": 12, "indexer_kv_heads": 1} | {
    "indexer_head_dim": 32,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
}
QWEN4_MOE = QWEN3_5_MOE | QWEN4_PARTS | {"ngram_vocab_size_base": 90, "split_ngram_parts": 4}
ROUTED = {
    "num_hidden_layers": 3,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 4,
    "topk_group": 2,
}
LATENT = (
    DECODER
    | ROUTED
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 64,
        "rope_theta": 500.0,
    }
)
LATENT_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
NEMOTRON_H = {key: value for key, value in DECODER.items() if key != "rms_norm_eps"} | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 5,
    "layer_norm_epsilon": 1e-3,
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 24,
    "conv_kernel": 4,
    "chunk_size": 32,
}
GRANITE_HYBRID = DECODER | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.45,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 32,
}
GPT2 = COMMON | {
    "model_type": "gpt2",
    "n_embd": 96,
    "n_head": 3,
    "n_layer": 2,
    "n_positions": 256,
    "n_ctx": 256,
    "layer_norm_epsilon": 1e-3,
}
BLOOM = COMMON | {
    "model_type": "bloom",
    "n_embed": 96,
    "n_head": 6,  # not a power of 2, so there are two series of slopes
    "n_layer": 2,
    "seq_length": 512,
    "layer_norm_epsilon": 1e-3,
}
GPT_OSS = DECODER | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": WINDOW,
    "rope_theta": 1500.0,
    "rope_scaling": YARN | {"truncate": False},
}
GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
GEMMA2 = GEMMA | {
    "model_type": "gemma2",
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 5.0,
}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 200.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
GEMMA4 = DECODER | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 200.0},
        FULL: {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
    },
}
GEMMA4_DONORS = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 2,
}


def qwen3_vl(model_type, text):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    text = text | {"model_type": f"{model_type}_text", "head_dim": 32, "rope_scaling": rope}
    return Variant(
        {
            "model_type": model_type,
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": vision | {"patch_size": 2, "deepstack_visual_indexes": []},
        },
        gguf_keys={"rope.dimension_sections": [6, 5, 5, 0]},
    )


VARIANTS = {
    "llama": Variant(LLAMA),
    "llama3_tied": Variant(
        LLAMA
        | {"tie_word_embeddings": True, "head_dim": 64}
        | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64}}
    ),
    "llama_odd_sizes": Variant(
        LLAMA
        | {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3}
        | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
        | {"rope_scaling": {"type": "linear", "factor": 3.0}}
    ),
    "llama_partial_rope": Variant(
        LLAMA
        | {"head_dim": 32, "hidden_act": "gelu", "partial_rotary_factor": 0.5}
        | {"rope_scaling": YARN | {"beta_fast": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5}},
        gguf=False,
    ),
    "mistral": Variant(LLAMA | {"model_type": "mistral", "sliding_window": None}),
    "mistral_window": Variant(
        LLAMA | {"model_type": "mistral", "sliding_window": WINDOW}, gguf=False
    ),
    "ministral3": Variant(
        {
            "model_type": "mistral3",
            "tie_word_embeddings": False,
            "text_config": DECODER
            | {"model_type": "ministral3", "head_dim": 32, "rope_parameters": MINISTRAL3_ROPE},
            "vision_config": VISION | {"model_type": "pixtral", "image_size": 4, "head_dim": 16},
        },
        gguf_keys={"rope.freq_base": 500.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
        | {"rope.scaling.original_context_length": 64, "rope.scaling.yarn_log_multiplier": 1.0}
        | {"attention.temperature_scale": 0.7},
        interleaves_rope=True,
        mistakes={"rope_parameters": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.0}},
    ),
    "mixtral": Variant(
        LLAMA | {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2},
        gguf_keys={"expert_count": 5},
        mistakes={"num_experts_per_tok": 3},
    ),
    "granite": Variant(
        LLAMA
        | {"model_type": "granite", "tie_word_embeddings": True, "rms_norm_eps": 0.05}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.45}
        | {"residual_multiplier": 0.4, "logits_scaling": 2.5},
        gguf_keys={"embedding_scale": 3.0, "attention.scale": 0.45}
        | {"residual_scale": 0.4, "logit_scale": 2.5},
        interleaves_rope=True,
        mistakes={"embedding_multiplier": 1.0, "attention_multiplier": 0.25}
        | {"residual_multiplier": 1.0, "logits_scaling": 1.0, "rms_norm_eps": 0.008},
    ),
    "phi3_window": Variant(
        PHI3 | {"sliding_window": WINDOW},
        gguf_keys={"attention.sliding_window": WINDOW},
        mistakes={"sliding_window": WINDOW + 1},
    ),
    "phi3_longrope": Variant(
        PHI3
        | {"partial_rotary_factor": 0.75, "sliding_window": 1024}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.1, 1.3, 1.5, 1.8, 2.0],
                "long_factor": [1.2, 2.0, 3.0, 5.0, 7.0, 9.0],
            }
        },
        gguf_keys={"attention.sliding_window": 1024, "rope.dimension_count": 12}
        | {"rope.scaling.original_context_length": 64}
        | {"rope.scaling.attn_factor": math.sqrt(1 + math.log(8) / math.log(64))},
        # The first takes the short factors, and the second no gain.
        mistakes={"original_max_position_embeddings": 256, "max_position_embeddings": 64},
    ),
    "smollm3": Variant(
        SMOLLM3 | {"num_hidden_layers": 4},
        interleaves_rope=True,
        mistakes={"no_rope_layer_interval": 5},
    ),
    "smollm3_window": Variant(
        SMOLLM3 | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": WINDOW},
        gguf=False,
    ),
    "qwen2_yarn": Variant(QWEN2 | {"rope_scaling": YARN}),
    "qwen2_window": Variant(
        QWEN2 | {"use_sliding_window": True, "max_window_layers": 1}, gguf=False
    ),
    "qwen3": Variant(QWEN3 | {"tie_word_embeddings": True}),
    "qwen3_moe": Variant(QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe_partly_dense": Variant(
        QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        gguf=False,
    ),
    "qwen3_vl": qwen3_vl("qwen3_vl", QWEN3),
    "qwen3_vl_moe": qwen3_vl("qwen3_vl_moe", QWEN3_MOE),
    "qwen3_5": Variant(QWEN3_5),
    "qwen3_5_moe": Variant(QWEN3_5_MOE),
    "qwen3_5_odd_sizes": Variant(
        QWEN3_5
        | {"layer_types": [FULL, LINEAR, LINEAR, FULL], "attention_bias": True}
        | {"linear_key_head_dim": 20, "linear_value_head_dim": 12, "linear_conv_kernel_dim": 3},
        gguf=False,
    ),
    "qwen3_5_multimodal": Variant(
        {
            "model_type": "qwen3_5",
            "tie_word_embeddings": True,
            "text_config": QWEN3_5
            | {"tie_word_embeddings": True, "linear_num_value_heads": 2}
            | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
            | {"mtp_num_hidden_layers": 1},
            "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16}
            | {"num_heads": 1, "patch_size": 2, "out_hidden_size": 64},
        }
    ),
    "qwen3_next": Variant(
        QWEN3_5_MOE
        | {"model_type": "qwen3_next", "linear_value_head_dim": 16}
        | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.25}},
        gguf_keys={"ssm.group_count": 2, "ssm.time_step_rank": 6},
        mistakes={"norm_topk_prob": False},
    ),
    "qwen4": Variant(
        QWEN3_5 | QWEN4_PARTS | {"model_type": "qwen4_text", "full_attention_interval": 2},
        gguf=False,
        mistakes={
            "indexer_budget": 256,
            "indexer_compress_ratio": 2,
            "output_gate_type": "sigmoid",
        },
    ),
    "qwen4_moe": Variant(
        QWEN4_MOE | {"model_type": "qwen4_moe_text", "ple_layer_ids": [1, 3], "heads_per_ngram": 2},
        gguf=False,
        mistakes={"indexer_budget": 256},
    ),
    # The texts have many a "c", which here ends a document.
    "qwen4_exp": Variant(
        QWEN4_MOE
        | {"model_type": "qwen4_exp_text", "layer_types": [LINEAR, FULL, LINEAR]}
        | {"ple_layer_ids": [3], "ple_embed_dim": 128, "heads_per_ngram": 2}
        | {"output_gate_type": "sigmoid", "eos_token_id": 66},
        gguf=False,
        mistakes={"output_gate_type": "silu"},
    ),
    "deepseek_v2": Variant(
        LATENT
        | {"model_type": "deepseek_v2", "q_lora_rank": None, "rope_scaling": LATENT_YARN}
        | {"topk_method": "group_limited_greedy", "norm_topk_prob": False, "n_shared_experts": 2},
        gguf=False,
        mistakes={"topk_method": "greedy", "rope_scaling": YARN | {"attention_factor": 1.0}},
    ),
    "deepseek_v3": Variant(
        LATENT | {"model_type": "deepseek_v3", "rope_scaling": LATENT_YARN},
        gguf=False,
        mistakes={"topk_group": 4, "norm_topk_prob": False, "routed_scaling_factor": 1.0}
        | {"rope_interleave": False},
    ),
    "deepseek_v3_odd_sizes": Variant(
        LATENT
        | {"model_type": "deepseek_v3", "rope_interleave": False, "attention_bias": True}
        | {"kv_lora_rank": 21, "qk_nope_head_dim": 13, "qk_rope_head_dim": 6, "v_head_dim": 19}
        | {"norm_topk_prob": False, "first_k_dense_replace": 0, "num_hidden_layers": 2},
        gguf=False,
    ),
    "glm4_moe_lite": Variant(
        LATENT | {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1},
        gguf=False,
        mistakes={"num_experts_per_tok": 2},
    ),
    "glm4_moe": Variant(
        DECODER
        | ROUTED
        | {
            "model_type": "glm4_moe",
            "first_k_dense_replace": 1,
            "head_dim": 32,
            "rope_theta": 500.0,
        }
        | {"partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True},
        gguf=False,
        mistakes={"partial_rotary_factor": 1.0, "n_group": 2},
    ),
    "nemotron_h": Variant(
        NEMOTRON_H | {"hybrid_override_pattern": "M-*-M", "use_bias": True, "mlp_bias": True},
        gguf=False,
        mistakes={"mlp_hidden_act": "relu", "time_step_limit": [0.0, 0.3]},
    ),
    "nemotron_h_moe": Variant(
        NEMOTRON_H
        | ROUTED
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*ME", "moe_latent_size": 32}
        | {"moe_shared_expert_intermediate_size": 128},
        gguf=False,
        mistakes={"routed_scaling_factor": 1.0},
    ),
    "granite_hybrid": Variant(
        GRANITE_HYBRID
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"},
        gguf=False,
        mistakes={"position_embedding_type": "rope"},
    ),
    "granite_hybrid_moe": Variant(
        GRANITE_HYBRID
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64},
        gguf=False,
        mistakes={"num_experts_per_tok": 3},
    ),
    "gpt2": Variant(GPT2),
    "gpt2_layer_scaled": Variant(
        GPT2 | {"n_inner": 128, "scale_attn_by_inverse_layer_idx": True}, gguf=False
    ),
    "bloom": Variant(BLOOM),
    "bloom_norm_residual": Variant(
        BLOOM | {"apply_residual_connection_post_layernorm": True}, gguf=False
    ),
    "gpt_oss": Variant(GPT_OSS),
    "gpt_oss_mxfp4": Variant(GPT_OSS, mxfp4=True),
    "gemma2": Variant(GEMMA2),
    "gemma2_query_scalar": Variant(GEMMA2 | {"query_pre_attn_scalar": 12}, gguf=False),
    "gemma3": Variant(GEMMA3),
    "gemma3_past_fp16": Variant(GEMMA3, post_norm_gain=2**15),
    "gemma3_multimodal": Variant(
        {
            "model_type": "gemma3",
            "text_config": GEMMA3 | {"num_hidden_layers": 2, "sliding_window_pattern": 2},
            "vision_config": VISION | {"image_size": 4},
            "mm_tokens_per_image": 4,
        },
        gguf=False,
    ),
    "gemma4_donors": Variant(GEMMA4_DONORS | {"head_dim": 256, "global_head_dim": 512}),
    "gemma4_k_eq_v": Variant(GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4_experts": Variant(
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 96}
    ),
    "gemma4_unified": Variant(
        {key: value for key, value in GEMMA4.items() if key != "hidden_size_per_layer_input"}
        | {"model_type": "gemma4_unified_text"}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        mistakes={"sliding_window": WINDOW + 1, "final_logit_softcapping": None},
    ),
    "gemma4_multimodal": Variant(
        {
            "model_type": "gemma4",
            "text_config": GEMMA4_DONORS | {"use_double_wide_mlp": True},
            "vision_config": VISION | {"num_key_value_heads": 1, "position_embedding_size": 4},
        }
    ),
}

# Each is for one test, which needs more positions than the others run, or an odd shape.
LONG_VARIANTS = {
    "qwen3_5_narrow_expert": Variant(QWEN3_5_MOE | {"shared_expert_intermediate_size": 2}),
    "llama3_long": Variant(
        LLAMA
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"max_position_embeddings": 131072, "rope_theta": 500000.0}
        | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 8192}}
    ),
    "gemma4_wide_window": Variant(GEMMA4_DONORS | {"sliding_window": 128}),
}
