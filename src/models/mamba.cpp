#include "models/mamba.h"

#include <algorithm>

#include "base/error.h"
#include "base/rounded_math.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/files/standard_config.h"
#include "models/settings.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr KeyPair kMambaKeys[] = {{"ssm.conv_kernel", "mamba_d_conv"},
                                  {"ssm.state_size", "mamba_d_state"},
                                  {"ssm.group_count", "mamba_n_groups"},
                                  {"ssm.time_step_rank", "mamba_n_heads"}};

// Transformers writes an infinity as an object.
void refuse_step_limit(const Config& config) {
  if (!config.has("time_step_limit")) return;
  const Json& limit = config.json().at("time_step_limit");
  const bool is_open = limit.is_array() && limit.size() == 2 && limit[0] == 0 &&
                       (!limit[1].is_number() || limit[1].get<double>() > 1e30);
  if (!is_open) config.reject("time_step_limit", "must be from 0 to infinity");
}

}  // namespace

// Unlike DeltaNet's, the gate comes before the norm.
Value mamba(Network& net, Value x, const Layer& layer) {
  const Config& config = net.config;
  refuse_step_limit(config);
  const int heads = config.size("mamba_n_heads"), groups = config.size("mamba_n_groups");
  if (heads % groups != 0) {
    config.reject("mamba_n_groups", str("is {}, which does not divide {} heads", groups, heads));
  }
  const int64_t key_size = size_within(config, "mamba_d_state", 1, kMaxDeltaHeadSize);
  const int64_t value_size = config.size("mamba_d_head");
  const int taps = size_within(config, "mamba_d_conv", 2, kMaxConvTaps);
  const Bias bias = net.bias("mamba_proj_bias");
  const std::string own = layer / "mamba.";
  const auto flat = [&](const std::string& name, int64_t rows, int64_t cols) {
    const Weight floats =
        map_values(net.checkpoint.matrix(own + name, rows, cols), std::identity{});
    return net.weight(reshape(floats, rows * cols));
  };

  const Value all =
      net.project(x, own + "in_proj", 2 * (heads * value_size + groups * key_size) + heads, bias);
  const auto values = static_cast<int>(heads * value_size),
             keys = static_cast<int>(groups * key_size);
  CausalConv conv{.in = all.columns(values, values + 2 * keys)};
  const Weight filters = net.checkpoint.matrix(own + "conv1d.weight", conv.in.width, taps);
  conv.taps = net.weight(transpose(map_values(filters, std::identity{})));
  if (config.flag("mamba_conv_bias", true))
    conv.bias = net.vector(own + "conv1d.bias", conv.in.width);
  const Value mixed = net.causal_conv(conv);

  Value y = net.selective_scan({.queries = mixed.columns(values + keys, keys),
                                .keys = mixed.columns(values, keys),
                                .values = mixed.columns(0, values),
                                .steps = all.columns(all.width - heads, heads),
                                .groups = groups,
                                .rates = flat("A", heads, 1),
                                .step_biases = net.vector(own + "dt_bias", heads),
                                .skips = flat("D", heads, 1)});
  y = net.activate(all.columns(0, values), {Activation::Kind::Silu}, y);
  NormSpec spec = net.rms_spec();
  spec.gain = flat("norm.weight", groups, values / groups);
  return net.project(net.norm(y, spec, values / groups), own + "out_proj", net.width, bias);
}

void standardize_mamba(Tensors& tensors, const Config& config) {
  const int groups = config.size("mamba_n_groups");
  for (int layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string own = str("layers.{}.mamba.", layer);
    if (const auto logs = take(tensors, own + "A_log")) {
      tensors[own + "A"] =
          reshape(map_values(*logs, [](float log) { return -rounded_exp(log); }), 1);
    }
    if (const auto skips = take(tensors, own + "D")) tensors[own + "D"] = reshape(*skips, 1);
    const auto gain = tensors.find(own + "norm.weight");
    if (gain == tensors.end() || gain->second.cols % groups != 0) continue;
    gain->second = reshape(gain->second, gain->second.cols / groups);
  }
}

std::string hybrid_layer_type(const std::string& type) {
  return type == "mamba" ? kLinearLayer : type == "attention" ? kFullLayer : type;
}

void read_mamba(GgufConfigReader& file) {
  Json& config = file.config;
  for (const KeyPair& pair : kMambaKeys) config[pair.config] = file.required(pair.gguf);
  config["mamba_d_head"] = file.required("ssm.inner_size") / file.required("ssm.time_step_rank");
  config["mamba_conv_bias"] = file.has_any_tensor(".ssm_conv1d.bias");
  config["mamba_proj_bias"] =
      file.has_any_tensor(".ssm_in.bias") || file.has_any_tensor(".ssm_out.bias");

  const std::vector<int64_t> kv_heads = file.by_layer("attention.head_count_kv");
  config["num_key_value_heads"] = std::max<int64_t>(std::ranges::max(kv_heads), 1);
  Json& types = config["layer_types"] = Json::array();
  for (const int64_t heads : kv_heads) types.push_back(heads > 0 ? kFullLayer : kLinearLayer);
}

void write_mamba(GgufKeyWriter& file) {
  const Config& config = file.config;
  refuse_step_limit(config);
  for (const KeyPair& pair : kMambaKeys) file.set_size(pair.gguf, config.size(pair.config));
  file.set_size("ssm.inner_size", 1.0 * config.size("mamba_n_heads") * config.size("mamba_d_head"));
  file.set_by_layer("attention.head_count_kv", config.size("num_key_value_heads"), {kFullLayer});
}

}  // namespace lanner::models
