#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/model_files.h"
#include "quant/weight.h"

// Safetensors and GGUF behind one view, so that a family need not know which it came from.
//
// Tensors have Transformers' names, less any `model.`, `transformer.` or `language_model.` prefix:
// `embed_tokens.weight`, `layers.0.self_attn.q_proj.weight`, `h.0.attn.c_attn.bias`,
// `lm_head.weight`. Their layout is the one that kernels want:
//
//   - Matrices are [outputs, inputs], GPT-2's too. Rope pairs row i of a head with row i + d/2.
//   - Fused QKV (GPT-2, BLOOM) is Q, then K, then V.
//   - A norm's weight is the whole gain: Gemma 2 and 3's and Qwen3.5's have had 1 added.
//   - In Qwen3.5's `linear_attn`, `A` is -exp(A_log), and value head h goes with key head
//     h % key heads in every tensor. Layers that predict further tokens are left out.
//   - Experts are stacked, gate and up apart, as `layers.N.mlp.experts.{gate,up,down}_proj.weight`
//     [experts * outputs, inputs] and `.bias` [experts, outputs]. (Gemma 4 has no `mlp.` there.)
//   - An encoder's names also lack `bert.`, `roberta.` and `encoder.`, and its head is RoBERTa's.
//   - A tied model has no `lm_head.weight`, unless its file has one unlike the embedding.
//   - A GGUF may have `rope_freqs.weight`: divisors of the full-attention layers' frequencies.
//
// The config has Transformers' keys, of the text model, with the family's defaults filled in. These
// are always there, however the file spelt them:
//
//   model_type (llama, mistral, qwen2, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, gpt2, bloom,
//   gemma2, gemma3, gemma4, gpt_oss, bert, roberta, xlm-roberta),
//   hidden_size, intermediate_size (but for qwen3_5_moe), num_hidden_layers, num_attention_heads,
//   num_key_value_heads, head_dim, vocab_size, max_position_embeddings, tie_word_embeddings,
//   rms_norm_eps or layer_norm_epsilon,
//   layer_types (one for each layer), and sliding_window if any of them is "sliding_attention",
//   rope_parameters.{full_attention,sliding_attention}.{rope_type,rope_theta,...} if it has rope,
//   num_experts and num_experts_per_tok if it has experts;
//   retrieval.{pooling,max_tokens,dimensions} if it embeds or reranks; see retrieval_config.h;
//   for Gemma 4, global_head_dim and num_global_key_value_heads.

namespace lanner {

using Tensors = std::map<std::string, Weight, std::less<>>;

class Checkpoint {
 public:
  // Refuses an unknown family or format, and a cut or inconsistent file.
  explicit Checkpoint(const ModelFiles& files);
  // For tensors and a config that are already as described above.
  Checkpoint(Config config, Tensors tensors, std::string source)
      : config_(std::move(config)), tensors_(std::move(tensors)), source_(std::move(source)) {}

  const std::string& source() const { return source_; }
  const Config& config() const { return config_; }
  const Tensors& tensors() const { return tensors_; }
  bool has(std::string_view name) const { return tensors_.contains(name); }

  // The same checkpoint with other tensors.
  Checkpoint with_tensors(Tensors tensors) const;

  // Each marks its tensor as used, and throws if it is absent or has another shape.
  Weight matrix(std::string_view name, int64_t rows, int64_t cols) const;
  Weight vector(std::string_view name, int64_t size) const { return matrix(name, 1, size); }
  Weight tensor(std::string_view name) const;  // of any shape

  // Marks the tensors whose names start with `prefix` as rightly unused.
  void ignore(std::string_view prefix) const;
  // One warning that lists the rest. Stored masks, rope tables and other towers are never listed.
  void warn_about_unused() const;

 private:
  Config config_;
  Tensors tensors_;
  std::string source_;
  bool is_gguf_ = false;
  mutable std::set<std::string, std::less<>> used_;
};

}  // namespace lanner
