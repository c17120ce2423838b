#include "text/tokenizer/character_map.h"

#include <cstring>

#include "base/error.h"

namespace lanner {
namespace {

// Unicode's longest has 33. Without a limit, a file could make a text grow without one.
constexpr size_t kMaxReplacementBytes = 256;

// A unit is a value if its top bit is set. Any other has its byte, whether a value hangs from it,
// and where its children lie.
constexpr uint32_t kIsValue = 1U << 31, kByte = 0xff, kHasValue = 1 << 8, kFarChildren = 1 << 9;

uint32_t children_of(uint32_t unit) { return unit >> 10 << (unit & kFarChildren ? 8 : 0); }

}  // namespace

CharacterMap::CharacterMap(std::string_view bytes) {
  uint32_t trie_bytes = 0;
  if (bytes.size() >= sizeof trie_bytes) std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
  if (trie_bytes == 0 || trie_bytes % 4 != 0 || trie_bytes > bytes.size() - sizeof trie_bytes) {
    fail("precompiled_charsmap is cut short or damaged");
  }
  units_.resize(trie_bytes / 4);
  std::memcpy(units_.data(), bytes.data() + sizeof trie_bytes, trie_bytes);
  replacements_ = bytes.substr(sizeof trie_bytes + trie_bytes);
}

std::optional<std::string_view> CharacterMap::find(std::string_view text) const {
  uint32_t node = children_of(units_[0]);
  for (const uint8_t byte : text) {
    node ^= byte;
    if (byte == 0 || node >= units_.size() || (units_[node] & (kIsValue | kByte)) != byte) break;
    const uint32_t unit = units_[node];
    node ^= children_of(unit);
    if (!(unit & kHasValue)) continue;
    if (node >= units_.size() || (units_[node] & ~kIsValue) > replacements_.size()) break;
    const auto rest =
        std::string_view(replacements_).substr(units_[node] & ~kIsValue, kMaxReplacementBytes);
    return rest.substr(0, rest.find('\0'));
  }
  return std::nullopt;
}

}  // namespace lanner
