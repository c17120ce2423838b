#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/log.h"
#include "base/rounded_math.h"
#include "models/settings.h"

namespace lanner::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr float kLeastDivisor = 1e-6F;  // of a frequency; angles then stay finite

float stretch_factor(const Config& rope, std::optional<float> fallback = {}) {
  const float factor = positive(rope, "factor", fallback);
  if (factor < kLeastDivisor) rope.reject("factor", str("is {}, which is too small", factor));
  return factor;
}

// In float32, as in training: far positions multiply a frequency's last bit by 100,000.
std::vector<float> geometric_frequencies(float theta, int columns) {
  std::vector<float> frequencies(columns / 2);
  for (int i = 0; i < columns / 2; ++i) {
    frequencies[i] =
        1 / rounded_pow(theta, static_cast<float>(2 * i) / static_cast<float>(columns));
  }
  return frequencies;
}

// A frequency, `share` of the way from itself to itself over `factor`.
float slowed(float frequency, float factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  return static_cast<float>(frequency * (1 - share) + frequency / factor * share);
}

int original_context(const Config& config, const Config& rope) {
  const bool stated = rope.has("original_max_position_embeddings");
  return stated ? rope.size("original_max_position_embeddings")
                : config.size("max_position_embeddings");
}

// Slows the pairs that turned few times in the original context.
void scale_llama3(RopeTable& table, const Config& config, const Config& rope) {
  const float factor = stretch_factor(rope);
  const double few = positive(rope, "low_freq_factor"), many = positive(rope, "high_freq_factor");
  if (many < few) rope.reject("high_freq_factor", "is under low_freq_factor");
  const double context = original_context(config, rope);
  for (float& frequency : table.frequencies) {
    const double turns = context * frequency / kTurn;
    frequency = slowed(frequency, factor, turns <= few ? 1 : (many - turns) / (many - few));
  }
}

// Stated, or else the ratio of the config's context to the original one.
float context_stretch(const Config& config, const Config& rope) {
  return stretch_factor(rope, static_cast<float>(config.size("max_position_embeddings")) /
                                  static_cast<float>(original_context(config, rope)));
}

// As llama3, but blended by a pair's index, and with sharper attention to make up for it.
void scale_yarn(RopeTable& table, const Config& config, const Config& rope) {
  const float factor = context_stretch(config, rope);
  const double context = original_context(config, rope), theta = rope.number("rope_theta");
  const auto pairs = static_cast<double>(table.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(context / (times * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(positive(rope, "beta_fast", 32));
  double last = pair_that_turns(positive(rope, "beta_slow", 1));
  if (last < first) rope.reject("beta_fast", "is under beta_slow");
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (int i = 0; i < std::ssize(table.frequencies); ++i) {
    table.frequencies[i] = slowed(table.frequencies[i], factor, (i - first) / ramp);
  }

  const auto gain = [&](float strength) { return static_cast<float>(yarn_gain(factor, strength)); };
  const bool is_ratio = rope.number("mscale", 0) != 0 && rope.number("mscale_all_dim", 0) != 0;
  table.factor = positive(
      rope, "attention_factor",
      is_ratio ? gain(positive(rope, "mscale")) / gain(positive(rope, "mscale_all_dim")) : gain(1));
}

RopeTable configured_table(const Config& config, const Config& rope, int head_size) {
  const float theta = positive(rope, "rope_theta");
  if (theta <= 1) rope.reject("rope_theta", str("is {}, but must be above 1", theta));
  if (head_size % 2 != 0) config.reject("head_dim", "must be even, since rope turns pairs");
  const double part = rope.number("partial_rotary_factor", 1);
  if (!(part * head_size >= 2 && part <= 1)) {
    rope.reject("partial_rotary_factor", str("is {}, but must be from 2 / head_dim to 1", part));
  }
  const int turned = static_cast<int>(head_size * part);

  // Partial rope is rope on the first columns. Proportional rope pairs columns across the whole
  // head, and stops the slowest pairs.
  const std::string type = rope.string("rope_type");
  const bool proportional = type == "proportional";
  if (!proportional && turned % 2 != 0) {
    rope.reject("partial_rotary_factor", "leaves an odd number of columns to turn");
  }
  RopeTable table{geometric_frequencies(theta, proportional ? head_size : turned)};
  std::fill(table.frequencies.begin() + turned / 2, table.frequencies.end(), 0.0F);

  if (type == "linear" || proportional) {
    const float factor = proportional ? stretch_factor(rope, 1) : stretch_factor(rope);
    for (float& frequency : table.frequencies) frequency /= factor;
  } else if (type == "llama3") {
    scale_llama3(table, config, rope);
  } else if (type == "yarn") {
    scale_yarn(table, config, rope);
  } else if (type == "longrope") {
    table.factor = static_cast<float>(longrope_gain(config, rope));
  } else if (type != "default") {
    rope.reject(
        "rope_type",
        str("is \"{}\"; lanner has default, linear, llama3, yarn, longrope and proportional",
            type));
  }
  return table;
}

void divide_frequencies(RopeTable& table, const Checkpoint& checkpoint, std::string_view tensor) {
  const std::vector<float> divisors =
      checkpoint.vector(tensor, std::ssize(table.frequencies)).floats();
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (!(divisors[i] >= kLeastDivisor)) {
      fail("{}: {} holds {}, which is no divisor for a frequency", checkpoint.source(), tensor,
           divisors[i]);
    }
    table.frequencies[i] /= divisors[i];
  }
}

// Transformers changes to the long divisors once a sequence passes the original context, which
// makes its cached keys wrong. So the choice is made once, for the longest sequence to come.
void scale_longrope(RopeTable& table, const Checkpoint& checkpoint, const Config& rope,
                    int context) {
  const int original = original_context(checkpoint.config(), rope);
  const bool is_long = context > original;
  if (is_long) {
    log_info(str("rope uses the model's long factors, as the context is over {} tokens", original));
  }
  divide_frequencies(table, checkpoint, is_long ? kLongFactors : kShortFactors);
  checkpoint.ignore(is_long ? kShortFactors : kLongFactors);
}

}  // namespace

RopeTable rope_table(const Checkpoint& checkpoint, std::string_view layer_type, int head_size,
                     int context) {
  const Config& config = checkpoint.config();
  const Config rope = config.section("rope_parameters").section(layer_type);
  RopeTable table = configured_table(config, rope, head_size);
  if (rope.string("rope_type") == "longrope") {
    scale_longrope(table, checkpoint, rope, context);
  } else if (layer_type == "full_attention" && checkpoint.has("rope_freqs.weight")) {
    divide_frequencies(table, checkpoint, "rope_freqs.weight");
  }
  return table;
}

double longrope_gain(const Config& config, const Config& rope) {
  if (rope.has("attention_factor")) return positive(rope, "attention_factor");
  const double stretch = std::max(context_stretch(config, rope), 1.0F);
  return std::sqrt(1 + std::log(stretch) / std::log(std::max(original_context(config, rope), 2)));
}

double yarn_gain(double stretch, double strength) {
  return 1 + 0.1 * strength * std::log(std::max(stretch, 1.0));
}

int context_length(const Config& config) {
  const int stated = config.size("max_position_embeddings");
  const Config rope = config.section("rope_parameters").section("full_attention");
  if (rope.string("rope_type", "") != "yarn") return stated;
  const double stretched = original_context(config, rope) * double{context_stretch(config, rope)};
  return static_cast<int>(std::clamp<double>(stretched, stated, kMaxConfigSize));
}

}  // namespace lanner::models
