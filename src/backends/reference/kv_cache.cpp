#include "backends/reference/kv_cache.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "quant/e4m3.h"

namespace lanner::reference {
namespace {

void round_to_fp8(std::span<float> head) {
  float largest = 0;
  for (const float x : head) largest = std::max(largest, std::abs(x));
  const float scale = fp8_cache_scale(largest);
  for (float& x : head) x = scale * e4m3_to_float(float_to_e4m3(x / scale));
}

}  // namespace

std::span<float> Slots::at(int32_t slot) const {
  if (slot < 0 || slot >= std::ssize(written_)) fail("there is no page or state slot {}", slot);
  return {reinterpret_cast<float*>(memory_->data()) + slot * floats_, static_cast<size_t>(floats_)};
}

std::span<float> Slots::write(int32_t slot) {
  const std::span<float> floats = at(slot);
  written_[slot] = true;
  return floats;
}

std::span<const float> Slots::read(int32_t slot) const {
  const std::span<float> floats = at(slot);
  if (!written_[slot]) fail("page or state slot {} is read before it is written", slot);
  return floats;
}

void KvCache::write(const Step& step, int sequence, int position, std::span<const float> keys,
                    std::span<const float> values) {
  const std::span<float> page = pages_.write(page_of(step, sequence, position));
  const auto token = page.begin() + position % kPageTokens * token_floats(shape_);
  std::ranges::copy(values, std::ranges::copy(keys, token).out);
  if (!rounds_to_fp8_) return;
  auto head = token;
  for (int i = 0; i < 2 * shape_.heads; ++i) {
    const int size = i < shape_.heads ? shape_.key_size : shape_.value_size;
    round_to_fp8({head, head + size});
    head += size;
  }
}

std::span<const float> KvCache::read(const Step& step, int sequence, int position) const {
  const int64_t floats = token_floats(shape_);
  return pages_.read(page_of(step, sequence, position))
      .subspan(position % kPageTokens * floats, floats);
}

int32_t KvCache::page_of(const Step& step, int sequence, int position) const {
  return step.pages[shape_.group].at(step.sequences[sequence].first_page + position / kPageTokens);
}

}  // namespace lanner::reference
