#include "text/grammar/char_encoding.h"

namespace lanner {
namespace {

using Ranges = std::vector<CharSet::Range>;

// Numbers written as `digits` digits of `bits` bits each, the first of which takes all higher bits.
// `spell(low, high, index)` gives the term for a range of values of one digit.
template <class Spell>
Term positional(Automaton& automaton, CharSet::Range range, int digits, int bits,
                const Spell& spell, int index = 0) {
  if (index == digits) return kEmpty;
  const int shift = bits * (digits - 1 - index);
  const uint32_t lower_bits = (1U << shift) - 1;
  std::vector<Term> alternatives;
  // At most three pieces: a part of the first digit's span, whole spans, and a part of the last's.
  for (uint32_t low = range.low; low <= range.high;) {
    const bool whole = (low & lower_bits) == 0 && (low | lower_bits) <= range.high;
    const uint32_t high =
        whole ? ((range.high + 1) & ~lower_bits) - 1 : std::min(low | lower_bits, range.high);
    const Term rest = positional(automaton, {low & lower_bits, high & lower_bits}, digits, bits,
                                 spell, index + 1);
    alternatives.push_back(automaton.sequence({spell(low >> shift, high >> shift, index), rest}));
    low = high + 1;
  }
  return automaton.choice(std::move(alternatives));
}

Ranges within(const CharSet& set, uint32_t low, uint32_t high) {
  return (set & CharSet::between(low, high)).ranges();
}

void add_utf8(Automaton& automaton, const CharSet& set, std::vector<Term>& out) {
  static constexpr uint32_t kFirstCode[] = {0, 0x80, 0x800, 0x10000, 0x110000};
  static constexpr uint32_t kLeadByte[] = {0, 0xc0, 0xe0, 0xf0};
  for (int extra = 0; extra < 4; ++extra) {
    const auto spell = [&](uint32_t low, uint32_t high, int index) {
      const uint32_t marker = index == 0 ? kLeadByte[extra] : 0x80;
      return automaton.symbols(marker | low, marker | high);
    };
    for (const auto range : within(set, kFirstCode[extra], kFirstCode[extra + 1] - 1)) {
      out.push_back(positional(automaton, range, extra + 1, 6, spell));
    }
  }
}

Term unicode_escape(Automaton& automaton, CharSet::Range units) {
  const auto spell = [&](uint32_t low, uint32_t high, int) {
    Term digit = low < 10 ? automaton.symbols('0' + low, '0' + std::min(high, 9U)) : kNothing;
    if (high < 10) return digit;
    for (const uint32_t ten : {'a', 'A'}) {
      digit = automaton.either(automaton.symbols(ten + std::max(low, 10U) - 10, ten + high - 10),
                               digit);
    }
    return digit;
  };
  return automaton.sequence({automaton.text("\\u"), positional(automaton, units, 4, 4, spell)});
}

void add_json_escapes(Automaton& automaton, const CharSet& set, std::vector<Term>& out) {
  // Escaping printable ASCII is pointless, so it is allowed only where anything is.
  const bool anything = set == CharSet::all();
  const std::string_view plain = "\"\\\b\f\n\r\t/", letters = "\"\\bfnrt/";
  for (size_t i = 0; i < plain.size(); ++i) {
    if (plain[i] == '/' ? anything : set.contains(plain[i])) {
      out.push_back(automaton.text(std::string{'\\', letters[i]}));
    }
  }
  const CharSet escaped = anything ? set : set & ~CharSet::between(' ', '~');
  for (const auto range : within(escaped, 0, 0xffff))
    out.push_back(unicode_escape(automaton, range));
  const auto surrogate = [&](uint32_t low, uint32_t high, int index) {
    const uint32_t base = index == 0 ? 0xd800 : 0xdc00;
    return unicode_escape(automaton, {base + low, base + high});
  };
  for (const auto [low, high] : within(escaped, 0x10000, 0x10ffff)) {
    out.push_back(positional(automaton, {low - 0x10000, high - 0x10000}, 2, 10, surrogate));
  }
}

}  // namespace

Term encode_character(Automaton& automaton, const CharSet& set, Escaping escaping) {
  std::vector<Term> alternatives;
  if (escaping == Escaping::kJson) {
    add_utf8(automaton, set & ~CharSet({{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}), alternatives);
    add_json_escapes(automaton, set, alternatives);
  } else {
    add_utf8(automaton, set, alternatives);
  }
  return automaton.choice(std::move(alternatives));
}

}  // namespace lanner
