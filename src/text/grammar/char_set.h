#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace lanner {

// A set of Unicode characters. It never holds a surrogate.
class CharSet {
 public:
  struct Range {
    uint32_t low, high;  // both included
    auto operator<=>(const Range&) const = default;
  };

  CharSet() = default;
  // In any order, and they may overlap.
  explicit CharSet(std::vector<Range> ranges);
  static CharSet between(uint32_t low, uint32_t high) { return CharSet({{low, high}}); }
  static CharSet of(std::u32string_view characters);
  static CharSet all() { return between(0, 0x10ffff); }
  // A general category, such as "L" or "Nd".
  static std::optional<CharSet> category(std::string_view name);

  const std::vector<Range>& ranges() const { return ranges_; }
  bool contains(uint32_t code) const;

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
  auto operator<=>(const CharSet&) const = default;

 private:
  std::vector<Range> ranges_;  // ascending, with gaps between them
};

}  // namespace lanner
