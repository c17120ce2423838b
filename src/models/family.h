#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_metadata.h"
#include "program/ops.h"

namespace lanner {

namespace models {
class Network;
struct Layer;
}  // namespace models
class GgufConfigReader;
class GgufKeyWriter;

// A tensor's name in a GGUF and in a Checkpoint. `#` stands for the layer. A pair without a final
// ".weight" or ".bias" stands for both.
struct NamePair {
  std::string_view gguf, standard;
};

// The names that most decoders have.
inline constexpr NamePair kDecoderNames[] = {
    {"token_embd", "embed_tokens"},
    {"output_norm", "norm"},
    {"output", "lm_head"},
    {"rope_freqs", "rope_freqs"},
    {"rope_factors_long", "rope_factors_long"},
    {"rope_factors_short", "rope_factors_short"},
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
    {"blk.#.nextn.eh_proj", "layers.#.eh_proj"},
    {"blk.#.nextn.enorm", "layers.#.enorm"},
    {"blk.#.nextn.hnorm", "layers.#.hnorm"},
    {"blk.#.nextn.shared_head_norm", "layers.#.shared_head.norm"},
};

// A GGUF key, less its architecture's prefix, and the config key that means the same.
struct KeyPair {
  std::string_view gguf, config;
  GgufType type = GgufType::U32;
};

// How llama.cpp's converter writes a family.
struct GgufSpelling {
  std::string_view architecture;
  // Where the architecture is another family's too: a key that is above 0 only in this one's files.
  std::string_view marked_by;
  // An earlier table overrides a later one.
  std::vector<std::span<const NamePair>> names = {kDecoderNames};
  // Read and written along with kModelKeys.
  std::vector<KeyPair> keys;
  // A JSON object of the settings that change the output but have no key, each with the value that
  // the equations assume if it is absent. `lanner quantize` stores any that would be lost.
  std::string_view unkeyed = R"({"hidden_act": "silu"})";
  // Whether rows 2i and 2i + 1 of a Q or K head are a pair for rope.
  bool interleaves_rope = false;

  // For what the tables cannot say. Each runs after them.
  void (*read)(GgufConfigReader& file) = nullptr;
  void (*arrange)(Tensors& tensors, const Config& config) = nullptr;
  void (*write)(GgufKeyWriter& file) = nullptr;

  // The tokenizer.ggml.model of a vocabulary with byte fallback, if it has one of its own. Such a
  // vocabulary is written without scores.
  std::string_view tokenizer_model;
  // Special tokens to write as user-defined, since other programs hide control tokens.
  std::vector<std::string_view> visible_tokens;

  std::optional<std::string> standard_name(std::string_view gguf_name) const;
  std::optional<std::string> gguf_name(std::string_view standard_name) const;
};

// Matrices that no mix quantizes, each named by a part of its GGUF name.
struct Precision {
  std::vector<std::string_view> f32;        // written to a GGUF as f32, as vectors are
  std::vector<std::string_view> as_stored;  // written in the format that they have
};

// All that lanner knows of one kind of model. Each is defined in models/families and listed in
// registry.cpp. files/open_checkpoint.h describes the config and tensors that the hooks must give.
struct Family {
  // What a config's model_type may say. The first is the family's name.
  std::vector<std::string_view> model_types;
  // A JSON object: what Transformers assumes for an absent key.
  std::string_view defaults;
  // Other names of config keys, each with the usual name.
  std::vector<std::pair<std::string_view, std::string_view>> aliases;
  // The entries of layer_types that it has besides full and sliding attention.
  std::vector<std::string_view> other_layer_types;
  bool has_rope = true;
  bool is_encoder = false;    // each token sees the whole input, so it cannot generate
  bool judges_pairs = false;  // a decoder that can rerank, by the logits of a yes and a no

  // Fills in what depends on other keys. `given` has the file's keys and the defaults.
  void (*complete_config)(const Config& given, Json& config) = nullptr;
  // Undoes the names and layouts that only this family's safetensors have.
  void (*from_safetensors)(Tensors& tensors, const Config& config) = nullptr;
  GgufSpelling gguf;
  Precision keep_precise;
  // Replaces the matrices that both kinds of file keep fused by the parts that the equations read.
  // It runs after quantizing, and a written GGUF does not see it.
  void (*split_tensors)(const Checkpoint& fused, Tensors& tensors) = nullptr;

  // The equations, from tokens to logits; or, if the config has a "retrieval" section, to the
  // pooled rows or their scores.
  Value (*build)(models::Network& net) = nullptr;
  // If it has an MTP head: that head's one whole layer, from residual stream to residual stream.
  Value (*predictor_layer)(models::Network& net, Value x, const models::Layer& layer) = nullptr;
  // If that residual has several streams: what the head makes of them for the output matrix.
  Value (*predictor_mixer)(models::Network& net, Value x, const models::Layer& layer) = nullptr;

  std::string_view name() const { return model_types.front(); }
};

// By the config's model_type, or the file's architecture. Each throws if lanner lacks the family.
const Family& family_of(const Config& config);
const Family& family_of(const GgufMetadata& metadata);

}  // namespace lanner
