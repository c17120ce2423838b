#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

// Unicode's own forms make a text at most 11 times as long. A file's steps could double it each.
void check_growth(size_t before, size_t after) {
  constexpr size_t kMaxGrowth = 16, kPrefixBytes = 64;
  if (after <= kMaxGrowth * before + kPrefixBytes) return;
  fail<InvalidRequest>("the tokenizer's normalizer makes this text over {} times as long",
                       kMaxGrowth);
}

bool is_white_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc's own ordering takes quadratic time on a long run of marks.
void order_marks(std::vector<int32_t>& codes) {
  const auto is_starter = [](int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

std::string run_step(const normalize::Unicode& form, std::string_view text) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (form.compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form.compatibility ? UTF8PROC_COMPAT : 0));
  std::string out;
  std::vector<int32_t> codes;
  const auto flush = [&] {
    order_marks(codes);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
    for (const int32_t code : codes) append_utf8(code, out);
    codes.clear();
  };
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    if (next.valid()) {
      std::array<int32_t, 32> parts;  // the longest decomposition has 18
      const auto count = utf8proc_decompose_char(static_cast<int32_t>(next.code), parts.data(),
                                                 parts.size(), options, nullptr);
      codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    } else {
      flush();
      out += text.substr(0, next.bytes);
    }
    text.remove_prefix(next.bytes);
  }
  flush();
  return out;
}

std::string run_step(normalize::Lowercase, std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    if (!next.valid()) {
      out += text.substr(0, next.bytes);
    } else if (next.code == U'İ') {  // the one letter whose lower case is two characters
      out += "i\u0307";
    } else {
      append_utf8(utf8proc_tolower(static_cast<int32_t>(next.code)), out);
    }
    text.remove_prefix(next.bytes);
  }
  return out;
}

std::string run_step(const normalize::Prepend& step, std::string_view text) {
  return text.empty() ? std::string() : step.prefix + std::string(text);
}

std::string run_step(const normalize::Replace& step, std::string_view text) {
  std::string out;
  size_t done = 0;
  for (Pattern::Matches matches(step.pattern, text); const auto match = matches.next();) {
    out.append(text.substr(done, match->begin - done)).append(step.replacement);
    done = match->end;
    check_growth(text.size(), out.size());
  }
  return out.append(text.substr(done));
}

std::string run_step(const normalize::Strip& step, std::string_view text) {
  if (step.left) text = strip_left(text);
  return std::string(step.right ? strip_right(text) : text);
}

bool is_control(char32_t code) {
  if (code == '\t' || code == '\n' || code == '\r') return false;
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_CO || code == 0xfffd;
}

// The blocks of ideographs, as `tokenizers` lists them.
bool is_chinese(char32_t code) {
  constexpr std::pair<char32_t, char32_t> kBlocks[] = {
      {0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},  {0x20000, 0x2a6df},
      {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f}};
  return std::ranges::any_of(
      kBlocks, [&](const auto& block) { return code >= block.first && code <= block.second; });
}

std::string run_step(normalize::Clean step, std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    const std::string_view character = text.substr(0, next.bytes);
    text.remove_prefix(next.bytes);
    if (step.controls && is_control(next.code)) continue;
    if (step.chinese && is_chinese(next.code)) {
      out.append(" ").append(character).append(" ");
    } else {
      out += step.controls && is_white_space(next.code) ? " " : character;
    }
  }
  return out;
}

size_t first_grapheme_bytes(std::string_view text) {
  Utf8Char last = first_char(text);
  size_t bytes = last.bytes;
  for (int32_t state = 0; bytes < text.size(); bytes += last.bytes) {
    const auto before = static_cast<int32_t>(last.code);
    last = first_char(text.substr(bytes));
    if (utf8proc_grapheme_break_stateful(before, static_cast<int32_t>(last.code), &state)) break;
  }
  return bytes;
}

// As `tokenizers` does it, which is not quite SentencePiece's way: a short grapheme is replaced
// whole if its start is in the map, and any other a character at a time.
std::string run_step(const CharacterMap& map, std::string_view text) {
  constexpr size_t kShortBytes = 5;
  const size_t size = text.size();
  std::string out;
  while (!text.empty()) {
    check_growth(size, out.size());
    std::string_view grapheme = text.substr(0, first_grapheme_bytes(text));
    text.remove_prefix(grapheme.size());
    if (const auto whole = grapheme.size() <= kShortBytes ? map.find(grapheme) : std::nullopt) {
      out += *whole;
      continue;
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, first_char(grapheme).bytes);
      out += map.find(character).value_or(character);
      grapheme.remove_prefix(character.size());
    }
  }
  return out;
}

}  // namespace

void add_bert_steps(normalize::Clean clean, bool strip_accents, bool lowercase,
                    std::vector<NormalizerStep>& steps) {
  steps.emplace_back(clean);
  if (strip_accents) {
    steps.emplace_back(normalize::Unicode{.compose = false});
    steps.emplace_back(normalize::Replace{Pattern::regex(R"(\p{Mn}+)"), ""});
  }
  if (lowercase) steps.emplace_back(normalize::Lowercase{});
}

std::string normalized(std::span<const NormalizerStep> steps, std::string_view text) {
  std::string out(text);
  for (const NormalizerStep& step : steps) {
    out = std::visit([&](const auto& kind) { return run_step(kind, std::string_view(out)); }, step);
    check_growth(text.size(), out.size());
  }
  return out;
}

std::string_view strip_left(std::string_view text) {
  while (!text.empty() && is_white_space(first_char(text).code)) {
    text.remove_prefix(first_char(text).bytes);
  }
  return text;
}

std::string_view strip_right(std::string_view text) {
  while (!text.empty() && is_white_space(last_char(text).code)) {
    text.remove_suffix(last_char(text).bytes);
  }
  return text;
}

}  // namespace lanner
