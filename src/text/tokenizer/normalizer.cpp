#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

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
  }
  return out.append(text.substr(done));
}

std::string run_step(const normalize::Strip& step, std::string_view text) {
  if (step.left) text = strip_left(text);
  return std::string(step.right ? strip_right(text) : text);
}

}  // namespace

std::string normalized(std::span<const NormalizerStep> steps, std::string_view text) {
  std::string out(text);
  for (const NormalizerStep& step : steps) {
    out = std::visit([&](const auto& kind) { return run_step(kind, std::string_view(out)); }, step);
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
