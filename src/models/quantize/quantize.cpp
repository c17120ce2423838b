#include "models/quantize/quantize.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/error.h"
#include "base/progress.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "models/family.h"
#include "models/quantize/mix.h"
#include "quant/encode.h"

namespace lanner {
namespace {

constexpr int64_t kTaskWeights = 16 << 10;  // a few hundred microseconds of work

constexpr Scaling kFp8Scaling{.group = kWholeRow, .fp8_inputs = true};

// How one matrix is to be encoded.
struct Recipe {
  Weight source;
  Encoding encoding;
  std::vector<float> column_emphasis;  // or empty
};

// The final norm's gain tells, with no sample text, which of the head's columns meet large inputs:
// in GPT-2 a few are over ten times the rest. A small gain is no sign of a small input, since
// models use it to tame their largest channels.
std::vector<float> head_emphasis(const Checkpoint& checkpoint, int64_t cols) {
  constexpr float kMostEmphasis = 1e4F;
  const auto norm = checkpoint.tensors().find(
      family_of(checkpoint.config()).gguf.standard_name("output_norm.weight").value_or(""));
  if (norm == checkpoint.tensors().end() || norm->second.rows != 1 || norm->second.cols != cols)
    return {};
  std::vector<float> squares = norm->second.floats();
  for (float& gain : squares) gain = std::isfinite(gain) ? gain * gain : 0;
  std::vector<float> sorted = squares;
  std::ranges::sort(sorted);
  const float median = sorted[cols / 2];
  if (!std::isnormal(median)) return {};
  for (float& square : squares) square = std::clamp(square / median, 1.0F, kMostEmphasis);
  return squares;
}

// What the views of one checkpoint share.
class Encoder {
 public:
  Encoder(int threads, std::string label, int64_t total_bytes)
      : pool_(threads), progress_(std::move(label), total_bytes) {}

  void read(const Recipe& recipe, int64_t first, std::span<std::byte> out) {
    const int64_t row_bytes = recipe.encoding.row_bytes(recipe.source.cols),
                  rows = std::ssize(out) / row_bytes;
    const int64_t task_rows = ceil_div(kTaskWeights, recipe.source.cols);
    const auto run_task = [&](int task, int) {
      const int64_t row = task * task_rows, count = std::min(task_rows, rows - row);
      encode_rows(recipe, first + row, out.subspan(row * row_bytes, count * row_bytes));
    };
    const auto tasks = static_cast<int>(ceil_div(rows, task_rows));
    const std::unique_ptr<std::atomic<int>, Leave> reading(&readers_);
    if (readers_++ == 0) {
      pool_.for_each(tasks, run_task);
    } else {
      for (int task = 0; task < tasks; ++task) run_task(task, 0);
    }
  }

 private:
  struct Leave {
    void operator()(std::atomic<int>* readers) const { --*readers; }
  };

  void encode_rows(const Recipe& recipe, int64_t first, std::span<std::byte> out) {
    const auto& [source, encoding, columns] = recipe;
    std::vector<float> values(std::ssize(out) / encoding.row_bytes(source.cols) * source.cols);
    source.decode_rows(first, values);
    if (!(largest_magnitude(values) <= kLargestEncodable)) {
      const auto is_too_large = [](float value) { return !(std::abs(value) <= kLargestEncodable); };
      fail("cannot quantize {}: it holds the value {}", source.name,
           *std::ranges::find_if(values, is_too_large));
    }
    std::vector<float> emphasis;
    while (!columns.empty() && emphasis.size() < values.size()) {
      emphasis.insert(emphasis.end(), columns.begin(), columns.end());
    }
    if (encoding.format == Format::F8_E4M3) {
      encode_fp8_rows(values, source.cols, out);
    } else {
      encode(encoding.format, values, out, emphasis);
    }
    progress_.advance(std::ssize(out));
  }

  ThreadPool pool_;
  Progress progress_;
  std::atomic<int> readers_ = 0;
};

}  // namespace

std::vector<std::string> mix_names() {
  std::vector<std::string> names;
  for (const Mix& mix : kMixes) names.emplace_back(mix.name);
  return names;
}

std::vector<std::string> gguf_mix_names() {
  std::vector<std::string> names = mix_names();
  std::erase_if(names, [](const std::string& name) { return find_mix(name).gguf_file_type < 0; });
  return names;
}

Checkpoint quantized(const Checkpoint& checkpoint, std::string_view mix_name, int threads) {
  const Mix& mix = find_mix(mix_name);
  const Config& config = checkpoint.config();
  Tensors tensors;
  std::vector<std::pair<Weight*, Recipe>> changes;
  const bool tied = !checkpoint.has("lm_head.weight");
  int64_t total_bytes = 0;
  for (const auto& [name, source] : checkpoint.tensors()) {
    const FormatInfo& stored = info(source.format);
    if (stored.block_bytes < stored.block_weights && source.format != Format::MXFP4 &&
        mix.body != Format::F8_E4M3) {
      fail(
          "{} is quantized already ({} is {}), and doing so twice loses much; start from the "
          "16-bit model",
          checkpoint.source(), source.name, stored.name);
    }
    const auto gguf_name = family_of(config).gguf.gguf_name(name);
    Weight& weight = tensors[name] = source;
    if (!gguf_name) continue;
    const Format format = mix.format_for(*gguf_name, weight, config, tied);
    if (format == weight.format) {
      if (format == Format::F8_E4M3) weight.scaling.fp8_inputs |= mix.body == format;
      continue;
    }
    const Encoding encoding{format, format == Format::F8_E4M3 ? kFp8Scaling : Scaling{}};
    const bool is_head = gguf_name == (tied ? "token_embd.weight" : "output.weight");
    changes.emplace_back(
        &weight, Recipe{source, encoding,
                        is_head ? head_emphasis(checkpoint, source.cols) : std::vector<float>()});
    total_bytes += weight.rows * encoding.row_bytes(weight.cols);
  }

  const auto encoder =
      std::make_shared<Encoder>(threads, str("Quantizing to {}", mix.name), total_bytes);
  for (const auto& [weight, recipe] : changes) {
    weight->read = [encoder, recipe](int64_t first, std::span<std::byte> out) {
      encoder->read(recipe, first, out);
    };
    weight->format = recipe.encoding.format;
    weight->scaling = recipe.encoding.scaling;
    weight->order = nullptr;
    weight->is_stored = false;
  }
  return checkpoint.with_tensors(std::move(tensors));
}

}  // namespace lanner
