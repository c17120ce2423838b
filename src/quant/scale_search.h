#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "quant/traits.h"

// Finds the scale and offset that lose least of a group of weights.
//
// The loss is a jagged function of the scale, with a dip wherever many weights fall near a level.
// So the search rounds the group under many trial scales, slides each to the bottom of its dip by
// least squares, and keeps the deepest. Sixteen groups go at once, one in each vector lane, so no
// sum crosses lanes and the vector width cannot change the result.

namespace lanner::scale_search {

inline constexpr int kLanes = 16;
using Lanes = std::array<float, kLanes>;

// A weight is stored as scale * level - offset.
struct Fit {
  Lanes scale{}, offset{};
};

// Values, and how many times each one's squared error counts; once if `emphasis` is empty.
struct Input {
  std::span<const float> values, emphasis;

  Input part(size_t first, size_t most) const {
    const size_t count = std::min(most, values.size() - first);
    return {values.subspan(first, count),
            emphasis.empty() ? emphasis : emphasis.subspan(first, count)};
  }
};

inline float inverse(float value) { return std::abs(value) > 1e-30F ? 1 / value : 0; }

// Adding 1.5 * 2^23 leaves no bits for a fraction.
inline float round_within(float value, float least, float most) {
  value = value > least ? value : least;
  value = value < most ? value : most;
  return value + 0x1.8p23F - 0x1.8p23F;
}

template <Format F>
struct Levels {
  using T = Traits<F>;
  static constexpr bool kEven = F != Format::IQ4_NL && F != Format::IQ4_XS;
  static constexpr int kCodes = 1 << T::kBits;
  // Integer dot products negate weights, which -128 would not survive.
  static float least() { return F == Format::Q8_0 ? -127 : T::value(0); }
  static float most() { return T::value(kCodes - 1); }

  static bool reaches(float value, int code) {
    return value > 0.5F * (T::value(code - 1) + T::value(code));
  }

  // With a mask, since the compiler turns a chain of selects into branches.
  static float nearest(float value) {
    if constexpr (kEven) return round_within(value, least(), most());
    float level = least();
#pragma GCC unroll 16
    for (int code = 1; code < 16; ++code) {
      level +=
          std::bit_cast<float>(-uint32_t{reaches(value, code)} &
                               std::bit_cast<uint32_t>(1.0F * T::value(code) - T::value(code - 1)));
    }
    return level;
  }

  static int code(float value) {
    if constexpr (kEven) return static_cast<int>(nearest(value)) - T::value(0);
    int below = 0;
#pragma GCC unroll 16
    for (int code = 1; code < 16; ++code) below += reaches(value, code);
    return below;
  }
};

class BestFit {
 public:
  BestFit() { loss_.fill(std::numeric_limits<float>::infinity()); }
  const Fit& fit() const { return fit_; }

  void offer(const Fit& fit, const Lanes& loss) {
    for (int l = 0; l < kLanes; ++l) {
      const float scale = fit.scale[l], offset = fit.offset[l], own = loss[l];
      const float old_scale = fit_.scale[l], old_offset = fit_.offset[l], old = loss_[l];
      fit_.scale[l] = own < old ? scale : old_scale;
      fit_.offset[l] = own < old ? offset : old_offset;
      loss_[l] = own < old ? own : old;
    }
  }

 private:
  Fit fit_;
  Lanes loss_;
};

template <Format F>
class Groups {
 public:
  static constexpr int kSize = Traits<F>::kGroup;
  static constexpr bool kHasOffset = Traits<F>::kHasOffset;
  using Codes = std::array<uint8_t, kLanes * kSize>;

  // Lanes beyond the end of the input hold zeros.
  explicit Groups(const Input& input) {
    for (Lanes& row : importance_) row.fill(1);
    spread(input.values, values_);
    spread(input.emphasis, importance_);
    Lanes squares{};
    low_ = high_ = values_[0];
    for (const Lanes& row : values_) {
      for (int l = 0; l < kLanes; ++l) {
        const float value = row[l], low = low_[l], high = high_[l];
        low_[l] = value < low ? value : low;
        high_[l] = value > high ? value : high;
        squares[l] += value * value;
      }
    }
    // Large weights count for more: they tend to meet large activations, and clipping them costs
    // more than its squared error says.
    Lanes per_rms;
    for (int l = 0; l < kLanes; ++l) per_rms[l] = inverse(std::sqrt(squares[l] / kSize));
    for (int i = 0; i < kSize; ++i) {
      for (int l = 0; l < kLanes; ++l) {
        importance_[i][l] *= 1 + std::abs(values_[i][l]) * per_rms[l];
        total_importance_[l] += importance_[i][l];
      }
    }
  }

  // The best fit, if scales and offsets could be stored exactly.
  Fit search() const {
    BestFit best;
    for (int i = 0; i <= kTrials; ++i) refine(i < kTrials ? trial(i) : best.fit(), best);
    return best.fit();
  }

  Lanes loss(const Fit& fit) const { return round(fit).error_error; }

  // Group by group.
  Codes codes(const Fit& fit) const {
    const Lanes per_scale = inverses(fit.scale);
    Codes codes;
    for (int i = 0; i < kSize; ++i) {
      std::array<int, kLanes> row;
      for (int l = 0; l < kLanes; ++l) {
        row[l] = Levels<F>::code((values_[i][l] + fit.offset[l]) * per_scale[l]);
      }
      for (int l = 0; l < kLanes; ++l) codes[l * kSize + i] = static_cast<uint8_t>(row[l]);
    }
    return codes;
  }

 private:
  // Sums over a group, each weighted by importance.
  struct Sums {
    Lanes error{}, level{}, error_error{}, error_level{}, level_level{};
  };

  static constexpr int kTrials = 16;

  // Trials put the group's ends at about its outermost levels.
  Fit trial(int index) const {
    if constexpr (kHasOffset) {
      constexpr float kOverhangs[] = {-0.3F, 0, 0.3F, 0.6F};
      return spanning(kOverhangs[index / 4], kOverhangs[index % 4]);
    } else if constexpr (!Levels<F>::kEven) {
      return with_extreme_at(index < 11 ? -143 + 4.0F * index : 105 + 4.0F * (index - 11));
    } else {
      constexpr int kBits = Traits<F>::kBits;
      constexpr float kStep = kBits == 4 ? 0.15F : kBits == 5 ? 0.25F : 0.4F;
      return with_extreme_at(Levels<F>::least() - (kBits == 8 ? 0 : 0.9F) + kStep * index);
    }
  }

  static void spread(std::span<const float> groups, std::array<Lanes, kSize>& lanes) {
    for (size_t l = 0; l < groups.size() / kSize; ++l) {
      for (int i = 0; i < kSize; ++i) lanes[i][l] = groups[l * kSize + i];
    }
  }

  static Lanes inverses(const Lanes& values) {
    Lanes result;
    for (int l = 0; l < kLanes; ++l) result[l] = inverse(values[l]);
    return result;
  }

  Fit with_extreme_at(float level) const {
    Fit fit;
    for (int l = 0; l < kLanes; ++l) {
      const float low = low_[l], high = high_[l];
      fit.scale[l] = (-low > high ? low : high) / level;
    }
    return fit;
  }

  // The ends lie this many levels beyond the outermost ones.
  Fit spanning(float below, float above) const {
    Fit fit;
    for (int l = 0; l < kLanes; ++l) {
      const float low = low_[l] < 0 ? low_[l] : 0;
      fit.scale[l] = (high_[l] - low) / (Levels<F>::most() + below + above);
      fit.offset[l] = -low - below * fit.scale[l];
    }
    return fit;
  }

  Sums round(const Fit& fit) const {
    const Lanes per_scale = inverses(fit.scale);
    Sums sums;
    for (int i = 0; i < kSize; ++i) {
#pragma GCC unroll 2
      for (int l = 0; l < kLanes; ++l) {
        const float value = kHasOffset ? values_[i][l] + fit.offset[l] : values_[i][l];
        const float level = Levels<F>::nearest(value * per_scale[l]);
        const float error = value - level * fit.scale[l];
        const float weighted_error = importance_[i][l] * error;
        const float weighted_level = importance_[i][l] * level;
        sums.error_error[l] += weighted_error * error;
        sums.error_level[l] += weighted_error * level;
        sums.level_level[l] += weighted_level * level;
        if constexpr (kHasOffset) {
          sums.error[l] += weighted_error;
          sums.level[l] += weighted_level;
        }
      }
    }
    return sums;
  }

  // Keeps the levels that `fit` rounds to, and regresses the errors on them.
  void refine(Fit fit, BestFit& best) const {
    const Sums sums = round(fit);
    Lanes loss;
    for (int l = 0; l < kLanes; ++l) {
      const float mean_level = sums.level[l] / total_importance_[l];
      const float mean_error = sums.error[l] / total_importance_[l];
      const float covariance = sums.error_level[l] - mean_level * sums.error[l];
      const float variance = sums.level_level[l] - mean_level * sums.level[l];
      const float slope = variance > 0.1F ? covariance / variance : 0;
      fit.scale[l] += slope;
      fit.offset[l] += slope * mean_level - mean_error;
      loss[l] = sums.error_error[l] - slope * covariance - mean_error * sums.error[l];
    }
    best.offer(fit, loss);
  }

  std::array<Lanes, kSize> values_{}, importance_;
  Lanes low_, high_, total_importance_{};
};

}  // namespace lanner::scale_search
