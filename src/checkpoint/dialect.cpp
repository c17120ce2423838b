#include "checkpoint/dialect.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace lanner {
namespace {

constexpr NamePair kDecoderNames[] = {
    {"token_embd", "embed_tokens"},
    {"output_norm", "norm"},
    {"output", "lm_head"},
    {"rope_freqs", "rope_freqs"},
    {"blk.#.attn_norm", "layers.#.input_layernorm"},
    {"blk.#.attn_q", "layers.#.self_attn.q_proj"},
    {"blk.#.attn_k", "layers.#.self_attn.k_proj"},
    {"blk.#.attn_v", "layers.#.self_attn.v_proj"},
    {"blk.#.attn_q_norm", "layers.#.self_attn.q_norm"},
    {"blk.#.attn_k_norm", "layers.#.self_attn.k_norm"},
    {"blk.#.attn_output", "layers.#.self_attn.o_proj"},
    {"blk.#.ffn_norm", "layers.#.post_attention_layernorm"},
    {"blk.#.ffn_gate", "layers.#.mlp.gate_proj"},
    {"blk.#.ffn_up", "layers.#.mlp.up_proj"},
    {"blk.#.ffn_down", "layers.#.mlp.down_proj"},
    {"blk.#.ffn_gate_inp", "layers.#.mlp.gate"},
    {"blk.#.ffn_gate_exps", "layers.#.mlp.experts.gate_proj"},
    {"blk.#.ffn_up_exps", "layers.#.mlp.experts.up_proj"},
    {"blk.#.ffn_gate_up_exps", "layers.#.mlp.experts.gate_up_proj"},
    {"blk.#.ffn_down_exps", "layers.#.mlp.experts.down_proj"},
};

constexpr NamePair kGptOssNames[] = {
    {"blk.#.attn_sinks.weight", "layers.#.self_attn.sinks"},
    {"blk.#.post_attention_norm", "layers.#.post_attention_layernorm"},
    {"blk.#.ffn_gate_inp", "layers.#.mlp.router"},
};

constexpr NamePair kQwen35Names[] = {
    {"blk.#.post_attention_norm", "layers.#.post_attention_layernorm"},
    {"blk.#.attn_qkv", "layers.#.linear_attn.in_proj_qkv"},
    {"blk.#.attn_gate", "layers.#.linear_attn.in_proj_z"},
    {"blk.#.ssm_alpha", "layers.#.linear_attn.in_proj_a"},
    {"blk.#.ssm_beta", "layers.#.linear_attn.in_proj_b"},
    {"blk.#.ssm_conv1d", "layers.#.linear_attn.conv1d"},
    {"blk.#.ssm_a", "layers.#.linear_attn.A"},
    {"blk.#.ssm_dt.bias", "layers.#.linear_attn.dt_bias"},
    {"blk.#.ssm_norm", "layers.#.linear_attn.norm"},
    {"blk.#.ssm_out", "layers.#.linear_attn.out_proj"},
    {"blk.#.ffn_gate_inp_shexp", "layers.#.mlp.shared_expert_gate"},
    {"blk.#.ffn_gate_shexp", "layers.#.mlp.shared_expert.gate_proj"},
    {"blk.#.ffn_up_shexp", "layers.#.mlp.shared_expert.up_proj"},
    {"blk.#.ffn_down_shexp", "layers.#.mlp.shared_expert.down_proj"},
};

constexpr NamePair kGemmaNames[] = {
    {"blk.#.post_attention_norm", "layers.#.post_attention_layernorm"},
    {"blk.#.ffn_norm", "layers.#.pre_feedforward_layernorm"},
    {"blk.#.post_ffw_norm", "layers.#.post_feedforward_layernorm"},
    // Gemma 4 only.
    {"per_layer_token_embd", "embed_tokens_per_layer"},
    {"per_layer_model_proj", "per_layer_model_projection"},
    {"per_layer_proj_norm", "per_layer_projection_norm"},
    {"blk.#.inp_gate", "layers.#.per_layer_input_gate"},
    {"blk.#.proj", "layers.#.per_layer_projection"},
    {"blk.#.post_norm", "layers.#.post_per_layer_input_norm"},
    {"blk.#.layer_output_scale.weight", "layers.#.layer_scalar"},
    {"blk.#.pre_ffw_norm_2", "layers.#.pre_feedforward_layernorm_2"},
    {"blk.#.post_ffw_norm_1", "layers.#.post_feedforward_layernorm_1"},
    {"blk.#.post_ffw_norm_2", "layers.#.post_feedforward_layernorm_2"},
    {"blk.#.ffn_gate_inp", "layers.#.router.proj"},
    {"blk.#.ffn_gate_inp.scale", "layers.#.router.scale"},
    {"blk.#.ffn_down_exps.scale", "layers.#.router.per_expert_scale"},
    {"blk.#.ffn_gate_exps", "layers.#.experts.gate_proj"},
    {"blk.#.ffn_up_exps", "layers.#.experts.up_proj"},
    {"blk.#.ffn_gate_up_exps", "layers.#.experts.gate_up_proj"},
    {"blk.#.ffn_down_exps", "layers.#.experts.down_proj"},
};

constexpr NamePair kGpt2Names[] = {
    {"token_embd", "wte"},
    {"position_embd", "wpe"},
    {"output_norm", "ln_f"},
    {"output", "lm_head"},
    {"blk.#.attn_norm", "h.#.ln_1"},
    {"blk.#.attn_qkv", "h.#.attn.c_attn"},
    {"blk.#.attn_output", "h.#.attn.c_proj"},
    {"blk.#.ffn_norm", "h.#.ln_2"},
    {"blk.#.ffn_up", "h.#.mlp.c_fc"},
    {"blk.#.ffn_down", "h.#.mlp.c_proj"},
};

constexpr NamePair kBloomNames[] = {
    {"token_embd", "word_embeddings"},
    {"token_embd_norm", "word_embeddings_layernorm"},
    {"output_norm", "ln_f"},
    {"output", "lm_head"},
    {"blk.#.attn_norm", "h.#.input_layernorm"},
    {"blk.#.attn_qkv", "h.#.self_attention.query_key_value"},
    {"blk.#.attn_output", "h.#.self_attention.dense"},
    {"blk.#.ffn_norm", "h.#.post_attention_layernorm"},
    {"blk.#.ffn_up", "h.#.mlp.dense_h_to_4h"},
    {"blk.#.ffn_down", "h.#.mlp.dense_4h_to_h"},
};

constexpr NamePair kBertNames[] = {
    {"token_embd", "embeddings.word_embeddings"},
    {"position_embd", "embeddings.position_embeddings"},
    {"token_types", "embeddings.token_type_embeddings"},
    {"token_embd_norm", "embeddings.LayerNorm"},
    {"blk.#.attn_q", "layer.#.attention.self.query"},
    {"blk.#.attn_k", "layer.#.attention.self.key"},
    {"blk.#.attn_v", "layer.#.attention.self.value"},
    {"blk.#.attn_output", "layer.#.attention.output.dense"},
    {"blk.#.attn_output_norm", "layer.#.attention.output.LayerNorm"},
    {"blk.#.ffn_up", "layer.#.intermediate.dense"},
    {"blk.#.ffn_down", "layer.#.output.dense"},
    {"blk.#.layer_output_norm", "layer.#.output.LayerNorm"},
    {"cls", "classifier.dense"},
    {"cls.output", "classifier.out_proj"},
};

// A GGUF calls all of them BERT.
constexpr FamilyDialect encoder(std::string_view model_type) {
  return {.model_type = model_type,
          .gguf_architecture = "bert",
          .defaults = R"({"max_position_embeddings": 512, "layer_norm_epsilon": 1e-12,
                          "type_vocab_size": 2, "pad_token_id": 1})",
          .names = kBertNames,
          .uses_decoder_names = false,
          .has_rope = false,
          .is_encoder = true};
}

// `sliding_window_pattern` N makes every Nth layer a full one, and the rest slide.
constexpr FamilyDialect kDialects[] = {
    {.model_type = "llama",
     .gguf_architecture = "llama",
     .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "use_sliding_window": false})",
     .gguf_interleaves_rope = true},
    {.model_type = "mistral",
     .gguf_architecture = "llama",
     .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "num_key_value_heads": 8, "sliding_window": 4096})",
     .gguf_interleaves_rope = true},
    {.model_type = "qwen2",
     .gguf_architecture = "qwen2",
     .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "use_sliding_window": false, "sliding_window": 4096,
                     "max_window_layers": 28})"},
    {.model_type = "qwen3",
     .gguf_architecture = "qwen3",
     .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "head_dim": 128, "use_sliding_window": false, "sliding_window": 4096,
                     "max_window_layers": 28})"},
    {.model_type = "qwen3_moe",
     .gguf_architecture = "qwen3moe",
     .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 768,
                     "intermediate_size": 6144, "decoder_sparse_step": 1,
                     "norm_topk_prob": false})"},
    {.model_type = "qwen3_5",
     .gguf_architecture = "qwen35",
     .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "vocab_size": 248320, "num_key_value_heads": 4, "head_dim": 256,
                     "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                     "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                     "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                     "linear_num_value_heads": 32})",
     .names = kQwen35Names,
     .gains_lack_one = true,
     .is_recurrent = true},
    {.model_type = "qwen3_5_moe",
     .gguf_architecture = "qwen35moe",
     .defaults = R"({"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "vocab_size": 248320, "num_key_value_heads": 2, "head_dim": 256,
                     "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                     "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                     "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                     "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
                     "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
     .names = kQwen35Names,
     .gains_lack_one = true,
     .is_recurrent = true},
    {.model_type = "gpt2",
     .gguf_architecture = "gpt2",
     .defaults = R"({"max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5,
                     "vocab_size": 50257, "tie_word_embeddings": true})",
     .names = kGpt2Names,
     .uses_decoder_names = false,
     .has_rope = false},
    {.model_type = "bloom",
     .gguf_architecture = "bloom",
     .defaults = R"({"max_position_embeddings": 2048, "layer_norm_epsilon": 1e-5,
                     "tie_word_embeddings": true})",
     .names = kBloomNames,
     .uses_decoder_names = false,
     .has_rope = false},
    {.model_type = "gemma2",
     .gguf_architecture = "gemma2",
     .defaults = R"({"max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
                     "vocab_size": 256000, "num_attention_heads": 8, "num_key_value_heads": 4,
                     "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                     "sliding_window_pattern": 2, "attn_logit_softcapping": 50,
                     "final_logit_softcapping": 30, "tie_word_embeddings": true})",
     .names = kGemmaNames,
     .gains_lack_one = true},
    {.model_type = "gemma3",
     .gguf_architecture = "gemma3",
     .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
                     "rope_local_base_freq": 1e4, "vocab_size": 262208, "num_attention_heads": 8,
                     "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
                     "sliding_window": 4096, "sliding_window_pattern": 6,
                     "tie_word_embeddings": true})",
     .names = kGemmaNames,
     .gains_lack_one = true},
    {.model_type = "gemma4",
     .gguf_architecture = "gemma4",
     .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
                     "rope_local_base_freq": 1e4, "vocab_size": 262144, "num_attention_heads": 8,
                     "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
                     "sliding_window": 512, "sliding_window_pattern": 6,
                     "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
                     "tie_word_embeddings": true,
                     "rope_parameters": {"rope_type": "proportional",
                                         "partial_rotary_factor": 0.25}})",
     .names = kGemmaNames},
    {.model_type = "gpt_oss",
     .gguf_architecture = "gpt-oss",
     .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 15e4,
                     "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2,
                     "num_experts_per_tok": 4, "attention_bias": true, "swiglu_limit": 7,
                     "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                         "original_max_position_embeddings": 4096}})",
     .names = kGptOssNames},
    encoder("bert"),
    encoder("roberta"),
    encoder("xlm-roberta"),
};

using Spelling = std::string_view NamePair::*;

std::optional<std::string> translate(const FamilyDialect& dialect, std::string_view name,
                                     Spelling from, Spelling to) {
  std::string pattern(name);
  std::string layer;
  if (const auto number = layer_of(name)) {
    layer = std::to_string(*number);
    const size_t at = pattern.find(str(".{}.", layer));
    if (at == pattern.npos) return std::nullopt;
    pattern.replace(at + 1, layer.size(), "#");
  }
  const std::span<const NamePair> shared(kDecoderNames,
                                         dialect.uses_decoder_names ? std::size(kDecoderNames) : 0);
  for (const auto table : {dialect.names, shared}) {
    for (const std::string_view ending : {"", ".weight", ".bias"}) {
      if (!pattern.ends_with(ending)) continue;
      const std::string stem = pattern.substr(0, pattern.size() - ending.size());
      const auto pair = std::ranges::find(table, stem, from);
      if (pair == table.end()) continue;
      std::string result = std::string((*pair).*to).append(ending);
      if (const size_t at = result.find('#'); at != result.npos) result.replace(at, 1, layer);
      return result;
    }
  }
  return std::nullopt;
}

const FamilyDialect& find_dialect(std::string_view FamilyDialect::* key, std::string_view value,
                                  std::string_view source) {
  const auto* found = std::ranges::find(kDialects, value, key);
  if (found != std::end(kDialects)) return *found;
  std::string known;
  for (const FamilyDialect& dialect : kDialects) {
    known += str("{}{}", known.empty() ? "" : ", ", dialect.model_type);
  }
  fail("{}: the model family \"{:.100}\" is not supported; lanner runs {}", source, value, known);
}

}  // namespace

std::optional<std::string> FamilyDialect::standard_name(std::string_view gguf_name) const {
  return translate(*this, gguf_name, &NamePair::gguf, &NamePair::standard);
}

std::optional<std::string> FamilyDialect::gguf_name(std::string_view standard_name) const {
  return translate(*this, standard_name, &NamePair::standard, &NamePair::gguf);
}

const FamilyDialect& dialect_of_model_type(std::string_view model_type, std::string_view source) {
  for (const std::string_view multimodal : {"gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"}) {
    if (model_type == str("{}_text", multimodal)) model_type = multimodal;
  }
  return find_dialect(&FamilyDialect::model_type, model_type, source);
}

const FamilyDialect& dialect_of_architecture(std::string_view architecture,
                                             std::string_view source) {
  return find_dialect(&FamilyDialect::gguf_architecture, architecture, source);
}

const FamilyDialect& dialect_of(const Config& standard) {
  return dialect_of_model_type(standard.string("model_type"), standard.source());
}

std::optional<int> layer_of(std::string_view tensor_name) {
  const std::string_view rest = tensor_name.substr(tensor_name.find('.') + 1);
  int layer = 0;
  const auto [end, error] = std::from_chars(rest.begin(), rest.end(), layer);
  if (error != std::errc() || layer < 0 || end == rest.end() || *end != '.') return std::nullopt;
  return layer;
}

}  // namespace lanner
