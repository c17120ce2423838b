// Rounds one head's key or value, and scatters it into its page: see HeadLayout.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/kv_forms.h"
#include "backends/cpu/kernels/math.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

constexpr float kLargestF16 = 65504, kLargestBf16 = 3e38F;

// As float_to_e4m3 and fp8_cache_scale do. Returns the scale of what load_e4m3 gives.
LANNER_INLINE float round_to_e4m3(const Group& group, Ints (&codes)[Group::kVectors]) {
  Floats largest = splat(0x1p-100F);
  LANNER_UNROLL for (const Floats vector : group.vectors) largest = max(largest, abs(vector));
  const auto scale =
      as<float>(((as<uint32_t>(max_lane(largest)) + 0x1fffff) & 0x7f800000) - (8U << 23));
  LANNER_UNROLL for (int v = 0; v < Group::kVectors; ++v) {
    const Floats magnitude = abs(group.vectors[v]) * (1 / scale);
    const auto bits = as<Ints>(magnitude);
    const Ints subnormal = as<Ints>(magnitude + 0x1p14F) - 0x46800000;
    const Ints normal = (bits - 0x3c000000 + 0x7ffff + (bits >> 20 & 1)) >> 20;
    codes[v] = (bits < 0x3c800000 ? subnormal : normal) | (as<Ints>(group.vectors[v]) >> 24 & -128);
  }
  return scale * kE4m3Factor;
}

// Writes a group's elements. Returns their scale, if they have one.
template <KvForm T>
LANNER_INLINE float narrow(const Group& group, std::byte* out) {
  Ints codes[Group::kVectors];
  const float scale = T == KvForm::Q8    ? group.quantize(codes)
                      : T == KvForm::FP8 ? round_to_e4m3(group, codes)
                                         : 1;
  LANNER_UNROLL for (int v = 0; v < Group::kVectors; ++v, out += kLanes * element_bytes(T)) {
    const Floats x = group.vectors[v];
    if constexpr (T == KvForm::F32) store(x, out);
    if constexpr (T == KvForm::F16) store_f16(clamp(x, kLargestF16), out);
    if constexpr (T == KvForm::BF16) store_bf16(x, out);
    if constexpr (has_scales(T)) store_int8(codes[v], out);
    // Half a pair may be left from another request. Times 0 it must be 0, so no NaN gets in.
    if constexpr (T == KvForm::Pairs) {
      store_bf16(min(max(x, splat(-kLargestBf16)), splat(kLargestBf16)), out);
    }
  }
  return scale;
}

// Elements go `Run` at a time, `stride` such runs apart, and the scale of group g to
// scales[g * stride].
template <KvForm T, int Run>
void store_strided(const float* in, int width, std::byte* elements, std::byte* scales, int stride) {
  constexpr int kBytes = element_bytes(T);
  for (int first = 0; first < width; first += kGroupColumns) {
    std::byte narrowed[kGroupColumns * kBytes];
    const float scale = narrow<T>(Group(in + first, width - first), narrowed);
    if (has_scales(T)) store(scale, scales + first / kGroupColumns * stride * sizeof scale);
    const int count = min(kGroupColumns, width - first);
    if (stride == 1 && count == kGroupColumns) {
      __builtin_memcpy(elements + first * kBytes, narrowed, sizeof narrowed);
      continue;
    }
    for (int i = 0; i < count; i += Run) {
      __builtin_memcpy(elements + (first + i) * stride * kBytes, narrowed + i * kBytes,
                       Run * kBytes);
    }
  }
}

}  // namespace

void store_key(const HeadLayout& layout, const float* key, std::byte* page, int token) {
  with_form(layout.form, [&]<KvForm T> {
    store_strided<T, kLaneTerms<T>>(key, layout.key_size, page + token * kLaneBytes<T>,
                                    page + layout.key_scales_at + token * sizeof(float),
                                    kPageTokens);
  });
}

void store_value(const HeadLayout& layout, const float* value, std::byte* page, int token) {
  with_form(layout.form, [&]<KvForm T> {
    const int half = token % kLaneTerms<T>;
    store_strided<T, 1>(value, layout.value_size,
                        page + ((token - half) * layout.value_stride + half) * element_bytes(T),
                        page + layout.value_scales_at + token * layout.value_groups * sizeof(float),
                        kLaneTerms<T>);
  });
}

}  // namespace lanner::cpu::LANNER_ISA
