#include "models/families/ngrams.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "base/os/input_file.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "models/files/gguf_config.h"
#include "models/files/gguf_keys.h"
#include "models/settings.h"
#include "program/partner.h"
#include "quant/views.h"

namespace lanner::models {
namespace {

constexpr int kMaxHeadsPerNgram = 64, kMaxNgramLayers = 16;
constexpr int64_t kMaxNgramBase = 1 << 30;

// A token goes through the program as one more than its id, in digits that every device's tables
// hold exactly. So 0 is a place before the sequence.
constexpr int kTokenDigits = 3, kDigitBits = 8;

constexpr KeyPair kNgramKeys[] = {{"ple.ngram_size", "ngram_size"},
                                  {"ple.heads_per_ngram", "heads_per_ngram"},
                                  {"ple.conv_kernel", "ple_conv_kernel_size"}};
constexpr KeyPair kHashKeys[] = {{"ple.layer_multipliers", "ple_multipliers"},
                                 {"ple.head_offsets", "ple_offsets"},
                                 {"ple.head_vocab_sizes", "ple_sizes"}};

struct NgramShape {
  explicit NgramShape(const Config& config)
      : tokens(size_within(config, "ngram_size", 2, kMaxConvTaps)),
        heads((tokens - 1) * size_within(config, "heads_per_ngram", 1, kMaxHeadsPerNgram)) {}

  int tokens;  // of the longest n-gram
  int heads;   // of all lengths together
};

int64_t ngram_boundary(const Config& config) {
  const std::vector<int64_t> ends = config.integers("eos_token_id");
  if (ends.empty()) config.reject("eos_token_id", "is missing, and n-grams need it");
  return ends[0];
}

// Config::integers takes only those that a double holds.
std::vector<int64_t> wide_integers(const Config& config, std::string_view key) {
  std::vector<int64_t> values;
  for (const Json& value : config.json().value(key, Json::array())) {
    if (!value.is_number_integer()) config.reject(key, "must list whole numbers");
    values.push_back(value.get<int64_t>());
  }
  return values;
}

// The `index`-th layer's part of a list that has `count` entries for each.
std::vector<int64_t> hash_constants(const Config& config, std::string_view key, int index,
                                    int count) {
  const std::vector<int64_t> all = wide_integers(config, key);
  if (all.size() != count * config.integers("ple_layer_ids").size()) {
    config.reject(key,
                  str("has {} entries, not {} for each layer with n-grams", all.size(), count));
  }
  const auto first = all.begin() + int64_t{index} * count;
  return {first, first + count};
}

// Its input is a row's last tokens, the newest first.
class NgramLookup final : public Partner {
 public:
  NgramLookup(Weight table, const Config& config, int index)
      : table_(std::move(table)),
        shape_(config),
        boundary_(ngram_boundary(config)),
        multipliers_(hash_constants(config, "ple_multipliers", index, shape_.tokens)),
        offsets_(hash_constants(config, "ple_offsets", index, shape_.heads)),
        sizes_(hash_constants(config, "ple_sizes", index, shape_.heads)) {
    for (int head = 0; head < shape_.heads; ++head) {
      if (offsets_[head] >= 0 && sizes_[head] > 0 && sizes_[head] <= table_.rows - offsets_[head]) {
        continue;
      }
      fail("{} has {} rows, but a head has {} from row {}", table_.name, table_.rows, sizes_[head],
           offsets_[head]);
    }
  }

  std::string name() const override { return table_.name + ", in its file"; }

  // A prompt's rows are read by many threads, since each read may wait for the disk.
  void run(const Step&, int rows, std::span<const float> in, std::span<float> out) override {
    const size_t digits = in.size() / rows, width = out.size() / rows;
    const auto one = [&](int row, int) {
      InputFile::check_once_after(
          [&] { look_up(in.subspan(row * digits, digits), out.subspan(row * width, width)); });
    };
    if (rows < kReaders) {
      for (int row = 0; row < rows; ++row) one(row, 0);
      return;
    }
    const std::scoped_lock lock(mutex_);
    if (!readers_) readers_.emplace(kReaders);
    readers_->for_each(rows, one);
  }

 private:
  static constexpr int kReaders = 16;

  // No n-gram reaches back past the end of a document.
  void look_up(std::span<const float> digits, std::span<float> out) const {
    const int each = shape_.heads / (shape_.tokens - 1);
    uint64_t hash = 0;
    bool has_ended = false;
    for (int back = 0; back < shape_.tokens; ++back) {
      int64_t token = -1;
      for (int digit = 0; digit < kTokenDigits; ++digit) {
        token += static_cast<int64_t>(digits[back * kTokenDigits + digit]) << digit * kDigitBits;
      }
      has_ended |= back > 0 && (token < 0 || token == boundary_);
      hash ^= static_cast<uint64_t>(has_ended ? boundary_ : token) * multipliers_[back];
      for (int head = (back - 1) * each; back > 0 && head < back * each; ++head) {
        table_.decode_rows(offsets_[head] + static_cast<int64_t>(hash % sizes_[head]),
                           out.subspan(head * table_.cols, table_.cols));
      }
    }
  }

  const Weight table_;
  const NgramShape shape_;
  const int64_t boundary_;
  const std::vector<int64_t> multipliers_, offsets_, sizes_;
  std::mutex mutex_;
  std::optional<ThreadPool> readers_;
};

// A convolution's state remembers the earlier tokens, and so follows drafts and cached prefixes.
Value recent_tokens(Network& net, int count) {
  const int width = count * kTokenDigits;
  const auto spell = [width](int64_t first, std::span<std::byte> out) {
    for (int64_t i = 0; i < std::ssize(out) / 4; ++i) {
      const int64_t shifted = (first + i / width + 1) >> i % kTokenDigits * kDigitBits;
      const bool is_top = i % kTokenDigits == kTokenDigits - 1;
      const auto digit = static_cast<float>(is_top ? shifted : shifted % (1 << kDigitBits));
      std::memcpy(&out[4 * i], &digit, sizeof digit);
    }
  };
  const Value digits = net.embed(net.weight({.name = "token_digits",
                                             .rows = net.config.size("vocab_size"),
                                             .cols = width,
                                             .read = spell}));
  std::vector<float> delays(static_cast<size_t>(count) * width);
  for (int column = 0; column < width; ++column) {
    delays[(count - 1 - column / kTokenDigits) * width + column] = 1;
  }
  return net.causal_conv({.in = digits,
                          .taps = net.weight(owned_weight("token_delays", width, delays)),
                          .silu = false});
}

uint64_t splitmix(uint64_t seed, int index) {
  uint64_t x = seed + 0x9e3779b97f4a7c15 * (index + 2);
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

int64_t next_prime(int64_t after) {
  for (int64_t number = std::max<int64_t>(after + 1, 2);; ++number) {
    int64_t divisor = 2;
    while (divisor * divisor <= number && number % divisor != 0) ++divisor;
    if (divisor * divisor > number) return number;
  }
}

// A checkpoint repeats the constants that follow from its config. Its 64-bit integers come as rows
// of four 16-bit digits, the lowest first.
void expect_constants(const std::optional<Weight>& stored, std::span<const int64_t> wanted,
                      int64_t origin = 0) {
  if (!stored) return;
  std::vector<float> digits;
  for (const int64_t value : wanted) {
    for (int shift = 0; shift < 64; shift += 16) {
      digits.push_back(static_cast<float>((value - origin) >> shift & 0xffff));
    }
  }
  if (stored->rows * stored->cols != std::ssize(digits) || stored->floats() != digits) {
    fail("{} is not what the config's seed and ngram_vocab_size_base give", stored->name);
  }
}

}  // namespace

Value embed_ngrams(Network& net, int index) {
  const NgramShape shape(net.config);
  const Weight table = net.checkpoint.tensor(kNgramTable);
  const int width = net.config.size("ple_embed_dim");
  if (shape.heads * table.cols != width) {
    net.config.reject("ple_embed_dim", str("is {}, but {} has rows of {} for {} heads", width,
                                           table.name, table.cols, shape.heads));
  }
  return net.hand_off({recent_tokens(net, shape.tokens)},
                      std::make_shared<NgramLookup>(table, net.config, index), width);
}

// Each head's size is the next prime, and the multipliers are odd and too small to overflow.
void complete_ngrams(const Config& given, Json& config) {
  std::vector<int64_t> layers = given.integers("ple_layer_ids");
  if (layers.empty()) return;
  std::ranges::sort(layers);
  layers.erase(std::ranges::unique(layers).begin(), layers.end());
  if (layers.front() < 1 || layers.back() > given.size("num_hidden_layers") ||
      layers.size() > kMaxNgramLayers) {
    given.reject("ple_layer_ids",
                 str("must name at most {} layers, counted from 1", kMaxNgramLayers));
  }
  config["ple_layer_ids"] = layers;
  if (!given.has("ple_embed_dim")) config["ple_embed_dim"] = given.size("hidden_size");
  if (given.has("ple_sizes")) return;

  const NgramShape shape(given);
  const int64_t base = given.integer("ngram_vocab_size_base");
  if (base < 1 || base > kMaxNgramBase) {
    given.reject("ngram_vocab_size_base", str("must be from 1 to {}", kMaxNgramBase));
  }
  const int64_t multiple = given.size("make_ngram_vocab_size_divisible_by");
  const uint64_t bound = std::max<int64_t>(INT64_MAX / given.size("vocab_size") / 2, 1);
  std::vector<int64_t> multipliers, offsets, sizes;
  int64_t prime = base - 1, rows = 0;
  for (uint64_t index = 0; index < layers.size(); ++index, rows = round_up(rows, multiple)) {
    const uint64_t seed = static_cast<uint64_t>(given.integer("seed")) + 10007 * index;
    for (int back = 0; back < shape.tokens; ++back) {
      multipliers.push_back(static_cast<int64_t>(2 * (splitmix(seed, back) % bound) + 1));
    }
    for (int head = 0; head < shape.heads; ++head, rows += prime) {
      offsets.push_back(rows);
      sizes.push_back(prime = next_prime(prime));
    }
  }
  config["ple_multipliers"] = multipliers;
  config["ple_offsets"] = offsets;
  config["ple_sizes"] = sizes;
}

void ngrams_from_safetensors(Tensors& tensors, const Config& config) {
  const std::vector<int64_t> layers = config.integers("ple_layer_ids");
  const bool is_adapter = !tensors.empty() && !tensors.begin()->second.changes.empty();
  if (layers.empty() || is_adapter) return;
  const NgramShape shape(config);
  std::vector<Weight> shards;
  int64_t rows = 0;
  for (int index = 0; index < std::ssize(layers); ++index) {
    const std::string own = str("layers.{}.ple.ple_embedding.", layers[index] - 1);
    const std::vector<int64_t> offsets = hash_constants(config, "ple_offsets", index, shape.heads);
    if (rows != offsets[0])
      fail("the n-gram tables before {} have {} rows, not {}", own, rows, offsets[0]);
    expect_constants(take(tensors, own + "ngram_heads_offsets"), offsets, rows);
    expect_constants(take(tensors, own + "ngram_heads_vocab_sizes"),
                     hash_constants(config, "ple_sizes", index, shape.heads));
    expect_constants(take(tensors, own + "layer_multipliers"),
                     hash_constants(config, "ple_multipliers", index, shape.tokens));

    const auto add = [&](const std::string& name) {
      const std::optional<Weight> shard = take(tensors, own + name);
      if (shard) rows += shards.emplace_back(*shard).rows;
      return shard.has_value();
    };
    if (add("ngram_embedding.weight")) continue;
    int count = 0;
    while (add(str("ngram_embedding.shard_{}.weight", count))) ++count;
    if (count == 0) fail("the tensor {}ngram_embedding.shard_0.weight is missing", own);
  }
  tensors[kNgramTable] = concat_rows(kNgramTable, std::move(shards));
}

void read_ngrams(GgufConfigReader& file) {
  std::vector<int64_t> layers = file.metadata.integers(file.key("ple.layers"));
  if (layers.empty()) return;
  Json& config = file.config;
  for (int64_t& layer : layers) layer = std::min<int64_t>(layer, kMaxLayers) + 1;
  config["ple_layer_ids"] = layers;
  for (const KeyPair& pair : kNgramKeys) config[pair.config] = file.required(pair.gguf);
  for (const KeyPair& pair : kHashKeys)
    config[pair.config] = file.metadata.integers(file.key(pair.gguf));
  config["eos_token_id"] = file.metadata.integers(file.key("ple.eos_token_id"));
  config["ple_embed_dim"] = int64_t{file.required("embedding_length_per_layer_input")} *
                            NgramShape({config, file.metadata.source()}).heads;
}

void write_ngrams(GgufKeyWriter& file) {
  const Config& config = file.config;
  std::vector<double> layers = config.numbers("ple_layer_ids");
  if (layers.empty()) return;
  for (double& layer : layers) --layer;
  file.metadata.set_numbers(file.key("ple.layers"), GgufType::I32, layers);
  for (const KeyPair& pair : kNgramKeys) file.set_size(pair.gguf, config.size(pair.config));
  for (const KeyPair& pair : kHashKeys) {
    const std::vector<int64_t> values = wide_integers(config, pair.config);
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), 8 * values.size());
    file.metadata.set(file.key(pair.gguf), {GgufType::U64, true, std::ssize(values), bytes});
  }
  file.set_size("ple.eos_token_id", static_cast<double>(ngram_boundary(config)));
  const int columns = config.size("ple_embed_dim") / NgramShape(config).heads;
  file.set_size("embedding_length_per_layer_input", columns);
}

}  // namespace lanner::models
