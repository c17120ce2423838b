#include "models/files/gguf_keys.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf_file.h"
#include "models/files/gguf_config.h"
#include "models/files/standard_config.h"
#include "models/rope.h"

namespace lanner {
namespace {

constexpr float kStopped = 1e30F;  // the divisor of a pair that does not turn

// As GgufSpelling::unkeyed, for rope.
constexpr std::string_view kUnkeyedRope = R"({"rope_type": null, "factor": 1, "truncate": true,
  "mscale": 0, "mscale_all_dim": 0, "partial_rotary_factor": 1})";

bool is_folded_into_divisors(const Config& rope) {
  const std::string type = rope.string("rope_type", "");
  return type == "llama3" || type == "proportional";
}

std::vector<float> rope_divisors(const Config& rope, int head_size) {
  const double factor = rope.number("factor", 1);
  const int turned =
      static_cast<int>(head_size * std::clamp(rope.number("partial_rotary_factor", 1), 0.0, 1.0));
  if (rope.string("rope_type") == "proportional") {
    std::vector<float> divisors(head_size / 2, kStopped);
    std::fill_n(divisors.begin(), turned / 2, static_cast<float>(factor));
    return divisors;
  }
  const double few = rope.number("low_freq_factor"), many = rope.number("high_freq_factor");
  std::vector<float> divisors;
  for (int pair = 0; pair < turned / 2; ++pair) {
    const double turns = rope.size("original_max_position_embeddings") / (2 * std::numbers::pi) /
                         std::pow(rope.number("rope_theta"), 2.0 * pair / turned);
    const double kept = turns <= few ? 0 : std::min(1.0, (turns - few) / (many - few));
    divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / factor)));
  }
  return divisors;
}

// The values of `wanted` that `got` lacks, among the keys of `unkeyed`.
Json differences(std::string_view unkeyed, const Json& wanted, const Json& got) {
  Json patch = Json::object();
  const Json assumed = parse_json(unkeyed, "the list of settings");
  for (const auto& [key, usual] : assumed.items()) {
    const Json a = wanted.value(key, usual), b = got.value(key, usual);
    const bool same = a.is_number() && b.is_number() ? a.get<float>() == b.get<float>() : a == b;
    if (!same) patch[key] = a;
  }
  return patch;
}

}  // namespace

GgufKeyWriter::GgufKeyWriter(const Config& config, Tensors& tensors, MetadataWriter& metadata)
    : config(config), family(family_of(config)), metadata(metadata), tensors_(tensors) {}

void GgufKeyWriter::write_all() {
  metadata.set_string("general.architecture", family.gguf.architecture);
  for (const KeyPair& pair : kModelKeys) {
    if (pair.config != "sliding_window" || has_window_key()) copy(config, pair);
  }
  for (const KeyPair& pair : family.gguf.keys) copy(config, pair);
  write_layer_count_and_gain();
  write_heads(config.size("head_dim"));
  if (family.gguf.write) family.gguf.write(*this);
  write_patch();
}

// block_count includes an MTP head. Of the two keys that multiply YaRN's gain,
// llama.cpp applies only attn_factor.
void GgufKeyWriter::write_layer_count_and_gain() {
  const int layers = config.size("num_hidden_layers");
  const bool has_predictor = tensors_.contains(str("blk.{}.nextn.eh_proj.weight", layers));
  set_size("block_count", layers + has_predictor);
  metadata.erase(key("nextn_predict_layers"));
  if (has_predictor) set_size("nextn_predict_layers", 1);
  metadata.erase(key("rope.scaling.yarn_attn_factor"));
  const Config full = rope(kFullLayer);
  if (full.string("rope_type", "") != "yarn" || !full.has("attention_factor")) return;
  metadata.set_number(
      key("rope.scaling.attn_factor"), GgufType::F32,
      full.number("attention_factor") / models::yarn_gain(full.number("factor", 1)));
}

std::string GgufKeyWriter::key(std::string_view name) const {
  return str("{}.{}", family.gguf.architecture, name);
}

void GgufKeyWriter::set_size(std::string_view name, double size) {
  metadata.set_number(key(name), GgufType::U32, size);
}

void GgufKeyWriter::set_by_layer(std::string_view name, int size,
                                 std::initializer_list<std::string_view> types) {
  std::vector<double> sizes;
  for (const std::string& type : config.strings("layer_types")) {
    sizes.push_back(std::ranges::count(types, type) > 0 ? size : 0);
  }
  // An MTP head has all but recurrence.
  if (tensors_.contains(str("blk.{}.nextn.eh_proj.weight", sizes.size())))
    sizes.push_back(std::ranges::count(types, kLinearLayer) > 0 ? 0 : size);
  metadata.set_numbers(key(name), GgufType::I32, sizes);
}

void GgufKeyWriter::write_heads(int head_size) {
  set_size("attention.key_length", head_size);
  set_size("attention.value_length", head_size);
  if (!family.has_rope) return;

  const Config full = rope(kFullLayer);
  const std::string type = full.string("rope_type");
  const bool is_scaled = type == "linear" || type == "yarn";
  if (is_scaled) metadata.set_string(key("rope.scaling.type"), type);
  for (const KeyPair& pair : kRopeKeys) {
    if (is_scaled || pair.config == "rope_theta") copy(full, pair);
  }
  if (type == "longrope") {
    set_size("rope.scaling.original_context_length", full.size("original_max_position_embeddings"));
    metadata.set_number(key("rope.scaling.attn_factor"), GgufType::F32,
                        models::longrope_gain(config, full));
  }
  const double part = type == "proportional" ? 1 : full.number("partial_rotary_factor", 1);
  set_size("rope.dimension_count", head_size * part);
  if (any_slides()) copy(rope(kSlidingLayer), {"rope.freq_base_swa", "rope_theta", GgufType::F32});
  if (is_folded_into_divisors(full)) {
    const std::vector<float> divisors = rope_divisors(full, head_size);
    if (divisors.empty()) full.reject("partial_rotary_factor", "leaves nothing to turn");
    tensors_["rope_freqs.weight"] =
        owned_weight("rope_freqs.weight", std::ssize(divisors), divisors);
  }
}

// How rope's pairs are shared among an image's axes, of which llama.cpp has a fourth. The default
// is even.
void GgufKeyWriter::write_rope_sections() {
  const double part = rope(kFullLayer).number("partial_rotary_factor", 1);
  const double pairs = std::floor(config.size("head_dim") * part / 2);
  std::vector<double> sections = rope(kFullLayer).numbers("mrope_section");
  if (sections.empty()) {
    sections = {std::floor((pairs + 2) / 3), std::floor((pairs + 1) / 3), std::floor(pairs / 3)};
  }
  sections.resize(4);
  metadata.set_numbers(key("rope.dimension_sections"), GgufType::I32, sections);
}

Config GgufKeyWriter::rope(std::string_view layer_type) const {
  return config.section("rope_parameters").section(layer_type);
}

bool GgufKeyWriter::any_slides() const {
  return std::ranges::count(config.strings("layer_types"), kSlidingLayer) > 0;
}

// Other programs take a window only for the families that alternate it with full layers.
bool GgufKeyWriter::has_window_key() const {
  return config.has("sliding_window_pattern") && any_slides();
}

void GgufKeyWriter::copy(const Config& from, const KeyPair& pair) {
  if (!from.has(pair.config)) return;
  metadata.set_number(key(pair.gguf), pair.type, from.number(pair.config));
}

// Finds what was lost by reading the keys back.
void GgufKeyWriter::write_patch() {
  const std::string header = metadata.header(0);
  const Config got = gguf_config(parse_gguf_header(header, config.source()).metadata, tensors_);
  Json patch = differences(family.gguf.unkeyed, config.json(), got.json());
  if (config.strings("layer_types") != got.strings("layer_types")) {
    patch["layer_types"] = config.strings("layer_types");
  }
  if (any_slides() && got.size("sliding_window", 0) != config.size("sliding_window")) {
    patch["sliding_window"] = config.size("sliding_window");
  }
  for (const char* type : {kFullLayer, kSlidingLayer}) {
    const Config wanted = rope(type);
    if (type == kFullLayer ? is_folded_into_divisors(wanted) : !any_slides()) continue;
    const Config read_back = got.section("rope_parameters").section(type);
    if (differences(kUnkeyedRope, wanted.json(), read_back.json()).empty()) continue;
    patch["rope_parameters"][type] = wanted.json();
    patch["rope_parameters"][type].emplace("truncate", true);
  }
  if (patch.empty()) return;
  metadata.set_string(kConfigPatchKey, dump_json(patch));
  log_warning(
      str("GGUF has no place for some of this model's settings, so only lanner will apply them: "
          "{:.300}",
          dump_json(patch)));
}

}  // namespace lanner
