#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/model_files.h"
#include "models/files/layout.h"

// Safetensors and GGUF behind one view, so that a family's equations need not know which they read.
//
// Tensors have Transformers' names, less any `model.`, `transformer.` or `language_model.` prefix:
// `embed_tokens.weight`, `layers.0.self_attn.q_proj.weight`, `h.0.attn.c_attn.bias`,
// `lm_head.weight`. Their layout is the one that kernels want:
//
//   - Matrices are [outputs, inputs]. Rope pairs row i of a head with row i + d/2.
//   - Fused QKV is Q, then K, then V.
//   - A norm's weight is the whole gain, also where the file holds the gain less 1.
//   - Experts are stacked, gate and up apart, as `...experts.{gate,up,down}_proj.weight`
//     [experts * outputs, inputs] and `.bias` [experts, outputs].
//   - An MTP head is the layer after the last, with `eh_proj`, `enorm`, `hnorm` and
//     `shared_head.norm`. Any further layers that predict tokens are left out.
//   - A tied model has no `lm_head.weight`, unless its file has one unlike the embedding.
//   - A GGUF may have `rope_freqs.weight`: divisors of the full-attention layers' frequencies.
//   - LongRoPE's divisors are `rope_factors_long.weight` and `rope_factors_short.weight`.
//
// The config has Transformers' keys, of the text model, with the family's defaults filled in. These
// are there however the file spelt them:
//
//   model_type, as the family's name;
//   hidden_size, num_hidden_layers, num_attention_heads, num_key_value_heads, head_dim, vocab_size,
//   max_position_embeddings, tie_word_embeddings, and rms_norm_eps or layer_norm_epsilon;
//   layer_types (one for each layer), and sliding_window if any of them is "sliding_attention";
//   rope_parameters.{full_attention,sliding_attention}.{rope_type,rope_theta,...} if it has rope;
//   num_experts and num_experts_per_tok if it has experts;
//   retrieval.{pooling,max_tokens,dimensions,dense_tanh,judges,answers} if it embeds or reranks;
//   see retrieval_config.h.

namespace lanner {

// Refuses an unknown family or format, and a cut or inconsistent file.
Checkpoint open_checkpoint(const ModelFiles& files, const EditTensors& edit = {});

}  // namespace lanner
