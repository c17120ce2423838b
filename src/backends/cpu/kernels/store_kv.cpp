// Rounds one head's key or value, and scatters it into its page: see HeadLayout.

#include "backends/cpu/kernels/entry_points.h"
#include "backends/cpu/kernels/kv_forms.h"
#include "backends/cpu/kernels/math.h"

namespace lanner::cpu::LANNER_ISA {
namespace {

constexpr float kLargestF16 = 65504, kLargestBf16 = 3e38F;

// Writes a group's elements. Returns their scale, which only Q8 has.
template <KvForm T>
LANNER_INLINE float narrow(const Group& group, std::byte* out) {
  Ints codes[Group::kVectors];
  const float scale = T == KvForm::Q8 ? group.quantize(codes) : 1;
  LANNER_UNROLL for (int v = 0; v < Group::kVectors; ++v, out += kLanes * element_bytes(T)) {
    const Floats x = group.vectors[v];
    if constexpr (T == KvForm::F32) store(x, out);
    if constexpr (T == KvForm::F16) store_f16(clamp(x, kLargestF16), out);
    if constexpr (T == KvForm::BF16) store_bf16(x, out);
    if constexpr (T == KvForm::Q8) store_int8(codes[v], out);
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
    if (T == KvForm::Q8) store(scale, scales + first / kGroupColumns * stride * sizeof scale);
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
