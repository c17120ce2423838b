#include "engine/tiny_model.h"

#include <bit>
#include <filesystem>
#include <fstream>
#include <random>

#include "base/json.h"
#include "base/os/process.h"
#include "text/tokenizer/spelling.h"

namespace lanner {
namespace {

constexpr int kWidth = 64, kHead = 32;

// ChatML with Hermes' tool calls. Like the real ones, it drops past reasoning.
constexpr std::string_view kTemplate = R"(
{%- if tools %}<|im_start|>system
{{ tools|tojson }} Answer with <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content.split('</think>')[-1] }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %})";

std::string config() {
  return str(R"({{"model_type": "mistral", "hidden_size": {0}, "intermediate_size": {0},
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": {1},
    "layer_types": ["sliding_attention", "full_attention"], "sliding_window": {2},
    "max_position_embeddings": {3}, "vocab_size": {4}, "eos_token_id": {5}}})",
             kWidth, kHead, kTinyWindow, kTinyContext, Token{kTinyVocabulary}, Token{kImEnd});
}

std::string tokenizer() {
  Json file = parse_json(R"({"model": {"type": "BPE", "vocab": {}, "merges": []},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
    "decoder": {"type": "ByteLevel"}, "added_tokens": []})",
                         "tokenizer");
  Json& vocabulary = file["model"]["vocab"];
  for (int byte = 0; byte < 256; ++byte) {
    std::string piece;
    append_spelled(Spelling::kByteLevel, std::string(1, static_cast<char>(byte)), piece);
    vocabulary[piece] = byte;
  }
  vocabulary["EN"] = Token{kEn};
  vocabulary["ING"] = Token{kIng};
  for (Token id = kImStart; const char* name : {"<|im_start|>", "<|im_end|>", "<|end|>"}) {
    file["added_tokens"].push_back({{"id", id++}, {"content", name}, {"special", true}});
  }
  return dump_json(file);
}

std::string safetensors() {
  Json header;
  std::string data;
  std::mt19937 random(1);
  const auto add = [&](const std::string& name, std::vector<int> shape) {
    const size_t first = data.size();
    const bool is_gain = shape.size() == 1;
    for (int i = 0; i < (is_gain ? shape[0] : shape[0] * shape[1]); ++i) {
      const float value = (is_gain ? 1 : 0) + static_cast<float>(random() % 2001) / 2500 - 0.4F;
      const auto bits = std::bit_cast<uint32_t>(value);
      data += {static_cast<char>(bits >> 16), static_cast<char>(bits >> 24)};
    }
    header[name + ".weight"] = {
        {"dtype", "BF16"}, {"shape", shape}, {"data_offsets", {first, data.size()}}};
  };
  add("model.embed_tokens", {kTinyVocabulary, kWidth});
  add("model.norm", {kWidth});
  add("lm_head", {kTinyVocabulary, kWidth});
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    for (const char* name : {"input_layernorm", "post_attention_layernorm"}) {
      add(layer + name, {kWidth});
    }
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) {
      add(layer + name, {kHead, kWidth});
    }
    for (const char* name : {"self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj",
                             "mlp.down_proj"}) {
      add(layer + name, {kWidth, kWidth});
    }
  }
  const std::string text = dump_json(header);
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text + data;
}

struct TinyModel {
  TinyModel() {
    std::filesystem::create_directory(folder);
    write("config.json", config());
    write("generation_config.json",
          str(R"({{"eos_token_id": [{}, {}], "top_k": 40}})", Token{kImEnd}, Token{kOtherEos}));
    write("tokenizer.json", tokenizer());
    write("chat_template.jinja", kTemplate);
    write("model.safetensors", safetensors());
  }
  ~TinyModel() { std::filesystem::remove_all(folder); }

  void write(const std::string& name, std::string_view contents) const {
    std::ofstream(folder + "/" + name, std::ios::binary) << contents;
  }

  std::string folder =
      (std::filesystem::temp_directory_path() / str("lanner-engine-{}", process_id())).string();
};

}  // namespace

const std::string& tiny_model_folder() {
  static const TinyModel model;
  return model.folder;
}

std::shared_ptr<Json> chat_of(const std::vector<std::string>& messages) {
  auto chat = std::make_shared<Json>();
  for (size_t i = 0; i < messages.size(); ++i) {
    (*chat)["messages"].push_back(
        {{"role", i % 2 ? "assistant" : "user"}, {"content", messages[i]}});
  }
  return chat;
}

std::shared_ptr<Json> chat_from(std::string_view json) {
  return std::make_shared<Json>(parse_json(json, "chat"));
}

std::vector<Token> bytes_of(std::string_view text) {
  std::vector<Token> tokens;
  for (const unsigned char byte : text) tokens.push_back(byte);
  return tokens;
}

std::vector<Token> random_tokens(int count, int seed) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % 256);
  return tokens;
}

}  // namespace lanner
