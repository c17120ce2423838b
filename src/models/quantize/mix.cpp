#include "models/quantize/mix.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace lanner {
namespace {

bool has_role(std::string_view gguf_name, std::string_view role) {
  return gguf_name.find(role) != gguf_name.npos;
}

bool has_any_role(std::string_view gguf_name, std::span<const std::string_view> roles) {
  return std::ranges::any_of(roles, [&](auto role) { return has_role(gguf_name, role); });
}

bool is_sensitive(const Mix& mix, std::string_view gguf_name, const Config& config) {
  const bool is_value = has_role(gguf_name, ".attn_v.") || has_role(gguf_name, ".attn_qkv.");
  const bool is_down = has_role(gguf_name, ".ffn_down");
  if (!is_value && !is_down) return false;
  const int layer = layer_of(gguf_name).value_or(0), layers = config.size("num_hidden_layers");
  const int eighth = layers / 8;
  if (mix.body != Format::IQ4_XS) {
    return layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
  }
  // A value head that many query heads share is cheap to widen.
  return is_down ? layer < eighth
                 : config.size("num_attention_heads") / config.size("num_key_value_heads") >= 4;
}

// For rows that are no multiple of 256: blocks of 32 that lose no more.
Format with_small_blocks(Format format) {
  if (format == Format::IQ4_XS) return Format::IQ4_NL;
  if (format == Format::Q4_K) return Format::Q5_0;
  if (format == Format::Q5_K) return Format::Q5_1;
  return format == Format::Q6_K ? Format::Q8_0 : format;
}

}  // namespace

bool keeps_full_precision(std::string_view gguf_name, const Weight& weight, const Family& family) {
  return weight.rows == 1 || !gguf_name.ends_with(".weight") ||
         has_role(gguf_name, ".ffn_gate_inp.") || has_any_role(gguf_name, family.keep_precise.f32);
}

Format Mix::format_for(std::string_view gguf_name, const Weight& weight, const Config& config,
                       bool embedding_is_head) const {
  const Family& family = family_of(config);
  if (keeps_full_precision(gguf_name, weight, family) ||
      has_any_role(gguf_name, family.keep_precise.as_stored) || weight.format == Format::MXFP4) {
    return weight.format;
  }
  if (!head && (gguf_name == "output.weight" || has_role(gguf_name, "_embd."))) {
    return weight.format;
  }
  Format format = body;
  if (gguf_name == "output.weight" || (embedding_is_head && has_role(gguf_name, "token_embd."))) {
    format = *head;
  } else if (is_sensitive(*this, gguf_name, config)) {
    format = sensitive;
  }
  const auto fits = [&](Format candidate) {
    return weight.cols % info(candidate).block_weights == 0;
  };
  if (!fits(format)) format = with_small_blocks(format);
  if (fits(format)) return format;
  return weight.format == Format::F32 ? Format::F16 : weight.format;
}

const Mix& find_mix(std::string_view name) {
  std::string known;
  for (const Mix& mix : kMixes) {
    const auto lower = [](unsigned char c) { return static_cast<char>(std::tolower(c)); };
    if (std::ranges::equal(name, mix.name, {}, lower)) return mix;
    known += str("{}{}", known.empty() ? "" : ", ", mix.name);
  }
  fail("cannot quantize to \"{}\"; the formats are {}", name, known);
}

}  // namespace lanner
