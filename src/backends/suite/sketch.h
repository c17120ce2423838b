#pragma once

#include <span>
#include <string>
#include <vector>

#include "program/builder/builder.h"

namespace lanner::suite {

// The same numbers on every platform, which <random>'s distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed);

  uint64_t bits();
  int below(int bound) { return static_cast<int>(bits() % bound); }
  float uniform(float low, float high);
  float normal();  // nearly: within 3.5 of 0
  void fill(std::span<float> values, float deviation = 1, float mean = 0);
  std::vector<int> permutation(int size);

 private:
  uint64_t state_;
};

struct NamedEncoding {
  std::string name;
  Encoding encoding;
};

// Every format, and the scaled ones with each kind of scaling.
const std::vector<NamedEncoding>& every_encoding();

// A Builder that makes up its weights.
class Sketch : public Builder {
 public:
  // Quantized blocks are random bytes, but for scales that give about this deviation.
  WeightId matrix(Encoding encoding, int rows, int cols, float deviation);
  WeightId vector(int width, float deviation, float mean = 0, Format format = Format::F32);
  WeightId floats(std::span<const float> values, int rows = 1);

  // Keeps the size of its input. With `experts`, a stack of that many.
  Projection projection(Encoding encoding, int outputs, int inputs, bool bias = false,
                        int experts = 1);
  Value project(Value x, Encoding encoding, int outputs, bool bias = false);
  Value gated(Value x, Encoding encoding, int outputs, const Activation& activation = {});
  ExpertsSpec experts_spec(Encoding encoding, int width, int hidden, int experts, int count,
                           bool bias);

  NormSpec rms(int width);
  NormSpec layer_norm(int width);
  Value rms_norm(Value x, int group = 0) { return norm(x, rms(group ? group : x.width), group); }
  RopeSpec rope_spec(int pairs, float factor = 1);

  Random random{1};

 private:
  WeightId add_weight(Encoding encoding, int cols, std::vector<std::byte> bytes);

  int weights_ = 0;
};

// x plus its routed experts and a shared one of another format. The last score is the shared one's.
Value with_shared_expert(Sketch& b, Value x, Value scores, int count);

inline constexpr Encoding kFp8WithInputs{Format::F8_E4M3, {.group = kWholeRow, .fp8_inputs = true}};
inline constexpr NormSpec kGainless{.epsilon = 1e-6F};
inline constexpr Activation kSigmoid{Activation::Kind::Sigmoid};
inline constexpr Activation kGelu{Activation::Kind::GeluTanh};
inline constexpr Activation kClampedSwiglu{Activation::Kind::ClampedSwiglu, 1.5F, 1.702F};

}  // namespace lanner::suite
