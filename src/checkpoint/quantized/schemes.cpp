#include "checkpoint/quantized/schemes.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/json.h"
#include "base/option_name.h"

namespace lanner {
namespace {

constexpr size_t kMaxSchemes = 64;

std::string in_lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// There may be one for each matrix of each expert, too many to look up by name.
std::vector<Config> sections_in(const Config& config) {
  std::vector<Config> sections;
  for (const auto& entry : config.json().items()) {
    if (!entry.value().is_object()) continue;
    sections.emplace_back(entry.value(), str("{}: {:.200}", config.source(), entry.key()));
  }
  return sections;
}

class SchemeReader {
 public:
  explicit SchemeReader(const ModelFiles& folder) : folder_(folder) {}

  std::vector<Scheme> read() && {
    const Config config = folder_.read_json("config.json");
    for (const Config& holder : {config, config.section("text_config")}) {
      for (const char* key : {"quantization_config", "compression_config"}) {
        if (!holder.has(key)) continue;
        read_method(holder.section(key));
        return std::move(schemes_);
      }
    }
    const auto [of_modelopt, of_gptq, of_awq] = kQuantizationFiles;
    if (folder_.read(of_modelopt)) {
      read_modelopt(folder_.read_json(of_modelopt).section("quantization"));
    } else if (folder_.read(of_gptq)) {
      read_method(folder_.read_json(of_gptq), "gptq");
    } else if (folder_.read(of_awq)) {
      read_method(folder_.read_json(of_awq), "awq");
    }
    return std::move(schemes_);
  }

 private:
  using enum Scheme::Kind;

  [[noreturn]] static void refuse(const Config& config, std::string_view scheme) {
    fail(
        "{}: the weights are quantized with {:.200}, which lanner cannot read; use the original "
        "model (with {}, if need be) or a GGUF of it",
        config.source(), scheme, option_name("quantize"));
  }

  void add(const Config& config, const Scheme& scheme) {
    if (std::ranges::count(schemes_, scheme) == 0) schemes_.push_back(scheme);
    if (schemes_.size() > kMaxSchemes) refuse(config, str("more than {} schemes", kMaxSchemes));
  }

  static int group_of(const Config& config, std::string_view key) {
    if (!config.has(key)) return 128;  // every tool's default
    return config.integer(key) == -1 ? kWholeRow : config.size(key);
  }

  static void read_tile(const Config& config, std::string_view key, Scheme& scheme) {
    const std::vector<int64_t> tile = config.integers(key);
    if (tile.size() != 2 || std::ranges::min(tile) < 1 || std::ranges::max(tile) > kMaxConfigSize) {
      config.reject(key, "must be two sizes");
    }
    scheme.rows = static_cast<int>(tile[0]);
    scheme.cols = static_cast<int>(tile[1]);
  }

  void read_method(const Config& config, std::string_view usual = "an unnamed method") {
    std::string method =
        config.string("quant_method", config.has("quant_algo") ? "modelopt" : usual);
    method = in_lower_case(method);
    if (method == "mxfp4") return;
    if (method == "fp8") return read_fp8(config);
    if (method == "fbgemm_fp8") return add(config, {.kind = Fp8, .fp8_inputs = true});
    if (method == "awq") return read_awq(config);
    if (method == "gptq") return read_gptq(config);
    if (method == "compressed-tensors") return read_compressed(config);
    if (!method.starts_with("modelopt")) refuse(config, method);
    if (config.has("quantization")) return read_modelopt(config.section("quantization"));
    const bool is_complete = config.has("quantized_layers") ||
                             config.string("quant_algo", "MIXED_PRECISION") != "MIXED_PRECISION";
    const char* file = kQuantizationFiles[0];
    read_modelopt(is_complete || !folder_.read(file)
                      ? config
                      : folder_.read_json(file).section("quantization"));
  }

  void read_fp8(const Config& config) {
    const std::string format = in_lower_case(config.string("fmt", "e4m3"));
    if (!format.ends_with("e4m3") && !format.ends_with("e4m3fn")) refuse(config, "FP8 " + format);
    Scheme scheme{.kind = Fp8, .fp8_inputs = true};
    if (config.has("weight_block_size")) {
      read_tile(config, "weight_block_size", scheme);
    } else {  // it does not say whether a channel or a tensor has a scale
      add(config, scheme);
      scheme.rows = kWholeRow;
    }
    add(config, scheme);
  }

  void read_modelopt(const Config& config) {
    if (config.string("quant_algo", "") != "MIXED_PRECISION") return read_algorithm(config);
    const Config layers = config.section("quantized_layers");
    if (layers.json().empty()) config.reject("quantized_layers", "is missing");
    for (const Config& layer : sections_in(layers)) read_algorithm(layer);
  }

  void read_algorithm(const Config& config) {
    if (!config.has("quant_algo")) return;  // only the cache is quantized
    const std::string name = config.string("quant_algo");
    if (name == "FP8") return add(config, {.kind = Fp8, .rows = kWholeRow, .fp8_inputs = true});
    if (name == "FP8_PER_CHANNEL_PER_TOKEN") return add(config, {.kind = Fp8, .fp8_inputs = true});
    if (in_lower_case(name) == "fp8_pb_wo") return add(config, {Fp8, 8, 128, 128});
    if (name == "MXFP8") return add(config, {.kind = Fp8, .cols = 32, .fp8_inputs = true});
    if (name != "NVFP4" && name != "W4A16_NVFP4") refuse(config, "ModelOpt's " + name);
    const int group = config.size("group_size", 16);
    if (group != 16) refuse(config, str("NVFP4 in groups of {}", group));
    add(config, {Nvfp4, 4, 1, 16});
  }

  void read_awq(const Config& config) {
    const int64_t bits = config.integer("bits", config.integer("w_bit", 4));
    if (bits != 4) refuse(config, str("{}-bit AWQ", bits));
    for (const char* key : {"version", "format"}) {
      const std::string layout = in_lower_case(config.string(key, "gemm"));
      if (layout != "gemm") refuse(config, str("AWQ's {} layout", layout));
    }
    if (const std::string packer = config.string("backend", ""); packer == "llm-awq") {
      refuse(config, packer);
    }
    if (!config.flag("zero_point", true)) refuse(config, "AWQ without zero points");
    add(config,
        {Awq, 4, 1, group_of(config, config.has("q_group_size") ? "q_group_size" : "group_size"),
         true});
  }

  void read_gptq(const Config& config) {
    const std::string layout =
        config.flag("is_marlin_format")
            ? "marlin"
            : config.string("checkpoint_format", config.string("format", "gptq"));
    if (layout != "gptq" && layout != "gptq_v2") refuse(config, str("GPTQ's {} layout", layout));
    if (const std::string word = config.string("pack_dtype", "int32"); word != "int32") {
      refuse(config, "GPTQ packed in " + word);
    }
    const auto add_own = [&](const Config& own) {
      const int64_t bits = own.integer("bits", config.integer("bits"));
      if (bits != 4 && bits != 8) refuse(config, str("{}-bit GPTQ", bits));
      const int group = group_of(own.has("group_size") ? own : config, "group_size");
      add(config,
          {.kind = Gptq,
           .bits = static_cast<int>(bits),
           .cols = group,
           .has_zeros = true,
           .is_reordered = own.flag("desc_act", config.flag("desc_act")) && group != kWholeRow,
           .zero_bias = layout == "gptq"});
    };
    add_own(config);
    for (const Config& own : sections_in(config.section("dynamic"))) add_own(own);
  }

  void read_compressed(const Config& config) {
    const std::string sparsity = config.section("sparsity_config").string("format", "dense");
    if (sparsity != "dense") refuse(config, sparsity);
    refuse_rotated_inputs(config.section("transform_config").section("config_groups"));
    for (const Config& group : sections_in(config.section("config_groups"))) {
      if (!group.has("weights")) continue;
      const std::string format = group.string("format", config.string("format", "dense"));
      if (!format.ends_with("-quantized") && format != "mixed-precision") {
        refuse(config, str("compressed-tensors' {} format", format));
      }
      read_group(group.section("weights"), group.section("input_activations"));
    }
  }

  // A rotation that was folded into the weights needs nothing more.
  static void refuse_rotated_inputs(const Config& transforms) {
    for (const Config& transform : sections_in(transforms)) {
      for (const Json& use : transform.json().value("apply", Json::array())) {
        if (Config(use, transform.source()).string("location").starts_with("weight_")) continue;
        refuse(transform, str("a {} transform of activations", transform.string("type", "stored")));
      }
    }
  }

  void read_group(const Config& weights, const Config& inputs) {
    const std::string type = weights.string("type", "int");
    Scheme scheme{.kind = Integers, .bits = weights.size("num_bits", 8)};
    const std::string strategy = weights.string("strategy", "tensor");
    if (strategy == "tensor") {
      scheme.rows = kWholeRow;
    } else if (strategy == "group" || strategy == "tensor_group") {
      scheme.cols = group_of(weights, "group_size");
    } else if (strategy == "block") {
      read_tile(weights, "block_structure", scheme);
    } else if (strategy != "channel") {
      refuse(weights, str("a scale for each {}", strategy));
    }
    scheme.has_zeros = !weights.flag("symmetric", true);
    const Json order = weights.json().value("actorder", Json());
    scheme.is_reordered = order == true || order == "group" || order == "dynamic";

    const std::string name = str("{}{}-bit {} weights by {}", scheme.has_zeros ? "asymmetric " : "",
                                 scheme.bits, type, strategy);
    if (type == "int") {
      if ((scheme.bits != 4 && scheme.bits != 8) || strategy == "tensor_group")
        refuse(weights, name);
    } else if (type != "float" || scheme.has_zeros) {
      refuse(weights, name);
    } else if (scheme.bits == 8 && strategy != "tensor_group") {
      scheme.kind = Fp8;
      scheme.fp8_inputs =
          inputs.string("type", "") == "float" && inputs.integer("num_bits", 8) == 8;
    } else if (scheme.bits == 4 && scheme.rows == 1 && (scheme.cols == 16 || scheme.cols == 32)) {
      scheme.kind = scheme.cols == 16 ? Nvfp4 : Mxfp4;
    } else {
      refuse(weights, name);
    }
    add(weights, scheme);
  }

  const ModelFiles& folder_;
  std::vector<Scheme> schemes_;
};

}  // namespace

std::vector<Scheme> read_schemes(const ModelFiles& folder) { return SchemeReader(folder).read(); }

}  // namespace lanner
