#include "backends/suite/sketch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/half.h"
#include "program/noise.h"

namespace lanner::suite {
namespace {

template <class T>
void store(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

void set_scale(Format format, std::byte* block, float scale, Random& random) {
  const auto half = [&](int at, float value) { store(block + at, float_to_f16(value)); };
  const float signed_scale = random.below(2) ? scale : -scale;
  // Offsets roughly center the codes.
  const auto with_offset = [&](int at, float middle_code) {
    half(at, scale);
    half(at + 2, scale * middle_code * random.uniform(0.8F, 1.2F));
  };
  switch (format) {
    case Format::Q4_1: return with_offset(0, -7.5F);
    case Format::Q5_1: return with_offset(0, -15.5F);
    case Format::Q2_K: return with_offset(80, 1.5F);
    case Format::Q4_K: return with_offset(0, 7.5F);
    case Format::Q5_K: return with_offset(0, 15.5F);
    case Format::Q3_K: return half(108, signed_scale);
    case Format::Q6_K: return half(208, signed_scale);
    case Format::MXFP4: return store(block, static_cast<uint8_t>(128 + std::ilogb(scale * 1.4F)));
    case Format::TQ1_0: return half(52, signed_scale);
    case Format::TQ2_0: return half(64, signed_scale);
    case Format::IQ1_M:
      for (int i = 0; i < 4; ++i) {
        const auto quarter =
            static_cast<std::byte>((float_to_f16(signed_scale) >> 4 * i & 15) << 4);
        block[49 + 2 * i] = (block[49 + 2 * i] & std::byte{15}) | quarter;
      }
      return;
    // The scaled formats get no NaN, but some subnormals.
    case Format::NVFP4:
      for (int g = 0; g < 4; ++g) {
        store<uint8_t>(block + g, random.below(16) ? 110 + random.below(17) : random.below(127));
      }
      return;
    case Format::F8_E4M3:
      for (std::byte& code : std::span(block, 32)) {
        if ((code & std::byte{127}) == std::byte{127}) code ^= std::byte{1};
      }
      return;
    case Format::INT4:
    case Format::INT8: return;
    default: return half(0, signed_scale);
  }
}

std::vector<std::byte> random_blocks(Format format, int64_t weights, float scale, Random& random) {
  const int64_t size = bytes_for(format, weights);
  std::vector<std::byte> bytes(size + sizeof(uint64_t));
  for (int64_t i = 0; i < size; i += sizeof(uint64_t)) store(&bytes[i], random.bits());
  bytes.resize(size);
  for (int64_t i = 0; i < size; i += info(format).block_bytes) {
    set_scale(format, &bytes[i], scale * random.uniform(0.5F, 1.5F), random);
  }
  return bytes;
}

void store_float(Format format, std::byte* at, float value) {
  if (format == Format::F32) return store(at, value);
  store(at, format == Format::F16 ? float_to_f16(value) : float_to_bf16(value));
}

std::vector<std::byte> random_rows(const Encoding& encoding, int rows, int cols, float scale,
                                   Random& random) {
  const auto& [format, scaling] = encoding;
  if (!is_scaled(format)) return random_blocks(format, int64_t{rows} * cols, scale, random);
  const Planes planes = encoding.planes(cols);
  std::vector<std::byte> bytes(rows * planes.row_bytes);
  for (int r = 0; r < rows; ++r) {
    std::byte* row = &bytes[r * planes.row_bytes];
    std::ranges::copy(random_blocks(format, cols, 1, random), row);
    for (int g = 0; g < planes.groups; ++g) {
      const float sign = format >= Format::INT4 && random.below(4) == 0 ? -1 : 1;
      store_float(scaling.type, row + planes.scales_at + bytes_for(scaling.type, g),
                  sign * scale * random.uniform(0.5F, 1.5F));
      if (!scaling.has_zeros) continue;
      // Mostly near the middle. A checkpoint's may be one more than the largest 4-bit code.
      const int middle = planes.default_zero;
      const int zero = random.below(8) ? middle * 3 / 4 + random.below(middle / 2 + 1)
                                       : random.below(std::min(2 * middle + 1, 256));
      store<uint8_t>(row + planes.zeros_at + g, zero);
    }
  }
  return bytes;
}

std::vector<std::byte> random_bytes(const Encoding& encoding, int rows, int cols, float deviation,
                                    float mean, Random& random) {
  const Format format = encoding.format;
  if (is_quantized(format)) {
    std::vector<float> trial(8192);
    decode(encoding, 256, random_rows(encoding, 32, 256, 1, random), trial);
    const float squares = std::inner_product(trial.begin(), trial.end(), trial.begin(), 0.0F);
    return random_rows(encoding, rows, cols, deviation / std::sqrt(squares / 8192), random);
  }
  std::vector<std::byte> bytes(bytes_for(format, int64_t{rows} * cols));
  for (size_t at = 0; at < bytes.size(); at += info(format).block_bytes) {
    store_float(format, &bytes[at], mean + deviation * random.normal());
  }
  return bytes;
}

}  // namespace

const std::vector<NamedEncoding>& every_encoding() {
  static const std::vector<NamedEncoding> all = [] {
    using enum Format;
    std::vector<NamedEncoding> list = {
        {"nvfp4", {NVFP4, {kWholeRow}}},
        {"f8_row", {F8_E4M3, {kWholeRow}}},
        {"f8_row_w8a8", {F8_E4M3, {.group = kWholeRow, .fp8_inputs = true}}},
        {"f8_g128_w8a8", {F8_E4M3, {.group = 128, .fp8_inputs = true}}},
        {"f8_g32", {F8_E4M3, {32, BF16}}},
        {"int4_g128", {INT4, {128, BF16}}},
        {"int4_g128z", {INT4, {128, F16, true}}},
        {"int4_g32z", {INT4, {32, BF16, true}}},
        {"int4_row", {INT4, {kWholeRow}}},
        {"int8_row", {INT8, {kWholeRow, BF16}}},
        {"int8_g64z", {INT8, {64, F16, true}}},
    };
    for (const FormatInfo& format : kFormats) {
      if (!is_scaled(format.format)) list.push_back({std::string(format.name), format.format});
    }
    return list;
  }();
  return all;
}

Random::Random(uint64_t seed) : state_(mix_bits(seed)) {}

uint64_t Random::bits() { return mix_bits(state_ += 0x9e3779b97f4a7c15); }

float Random::uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24F;
}

float Random::normal() {
  const uint64_t x = bits();
  const auto sum =
      static_cast<int>((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48));
  return static_cast<float>(sum - 2 * 0xffff) * (1.7320508F / 0x10000);
}

void Random::fill(std::span<float> values, float deviation, float mean) {
  for (float& value : values) value = mean + deviation * normal();
}

std::vector<int> Random::permutation(int size) {
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int i = size - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

WeightId Sketch::matrix(Encoding encoding, int rows, int cols, float deviation) {
  return add_weight(encoding, cols, random_bytes(encoding, rows, cols, deviation, 0, random));
}

WeightId Sketch::vector(int width, float deviation, float mean, Format format) {
  return add_weight(format, width, random_bytes(format, 1, width, deviation, mean, random));
}

WeightId Sketch::floats(std::span<const float> values, int rows) {
  const auto bytes = std::as_bytes(values);
  return add_weight(Format::F32, static_cast<int>(values.size()) / rows,
                    {bytes.begin(), bytes.end()});
}

Projection Sketch::projection(Encoding encoding, int outputs, int inputs, bool bias, int experts) {
  const float deviation = 1 / std::sqrt(static_cast<float>(inputs));
  Projection projection{matrix(encoding, experts * outputs, inputs, deviation)};
  const Format bias_format = is_quantized(encoding.format) ? Format::F32 : encoding.format;
  if (bias) projection.bias = matrix(bias_format, experts, outputs, 0.5F);
  return projection;
}

Value Sketch::project(Value x, Encoding encoding, int outputs, bool bias) {
  return linear(x, projection(encoding, outputs, x.width, bias));
}

Value Sketch::gated(Value x, Encoding encoding, int outputs, const Activation& activation) {
  const Value gate = project(x, encoding, outputs), up = project(x, encoding, outputs);
  return activate(gate, activation, up);
}

ExpertsSpec Sketch::experts_spec(Encoding encoding, int width, int hidden, int experts, int count,
                                 bool bias) {
  return {.gate = projection(encoding, hidden, width, bias, experts),
          .up = projection(encoding, hidden, width, bias, experts),
          .down = projection(encoding, width, hidden, bias, experts),
          .count = count};
}

NormSpec Sketch::rms(int width) { return {.epsilon = 1e-5F, .gain = vector(width, 0.25F, 1)}; }

NormSpec Sketch::layer_norm(int width) {
  return {NormSpec::Kind::Layer, 1e-5F, vector(width, 0.25F, 1), vector(width, 0.25F)};
}

RopeSpec Sketch::rope_spec(int pairs, float factor) {
  std::vector<float> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::pow(1e4F, -1.0F * i / pairs);
  return {floats(frequencies), factor};
}

// Every other weight can only be read, as a rearranged view of a checkpoint is.
WeightId Sketch::add_weight(Encoding encoding, int cols, std::vector<std::byte> bytes) {
  Weight made = owned_weight(str("w{}", weights_), encoding, cols, std::move(bytes));
  if (weights_++ % 2 == 1) made.is_stored = false;
  return weight(std::move(made));
}

Value with_shared_expert(Sketch& b, Value x, Value scores, int count) {
  const int experts = scores.width - 1, hidden = 160;
  const Value n = b.rms_norm(x);
  const Value share = b.activate(scores.columns(experts, 1), kSigmoid);
  const Value shared = b.multiply(b.gated(n, Format::Q8_0, hidden), share);
  x = b.add(x, b.project(shared, Format::BF16, x.width));
  const ExpertsSpec spec = b.experts_spec(Format::Q4_0, x.width, hidden, experts, count, false);
  return b.add(x, b.experts(n, scores.columns(0, experts), spec));
}

}  // namespace lanner::suite
