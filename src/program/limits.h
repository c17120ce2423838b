#pragma once

#include <cstdint>

namespace lanner {

// Q8 is 8-bit integers with a scale for each token and head, or a finer one. FP8 is E4M3, with the
// fp8_cache_scale of each token and head.
enum class KvType : uint8_t { F32, F16, BF16, Q8, FP8 };

constexpr bool is_bytes(KvType type) { return type == KvType::Q8 || type == KvType::FP8; }
constexpr int element_bytes(KvType type) {
  return type == KvType::F32 ? 4 : is_bytes(type) ? 1 : 2;
}

// What an executor must have room for.
struct Limits {
  int rows;       // in a step
  int sequences;  // in a step, and slots
  int outputs;    // in a step
  int context;    // positions in a sequence
  KvType kv_type;
  int state_slots = 0;
  // Holds each weight to 1.05 times its bytes in the file, where a wider layout would be faster.
  bool compact_weights = false;
};

}  // namespace lanner
