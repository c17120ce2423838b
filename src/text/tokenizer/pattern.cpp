#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <string>

#include "base/error.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

// PCRE2's own \s also takes U+180E, and its classes do not nest (BLOOM's pattern nests one).
std::string from_oniguruma(std::string_view source) {
  std::string out;
  int depth = 0;
  for (size_t i = 0; i < source.size(); ++i) {
    const std::string_view rest = source.substr(i);
    if (rest[0] == '\\') {
      const std::string_view escape = rest.substr(0, 2);
      out += escape == "\\s" ? "\\p{White_Space}" : escape == "\\S" ? "\\P{White_Space}" : escape;
      ++i;
    } else if (depth > 0 && (rest.starts_with("[^") || rest.starts_with("&&"))) {
      fail("the pattern {} intersects character classes, which is not supported", source);
    } else if (depth > 0 && rest.starts_with("[:") && rest.find(":]") != std::string_view::npos) {
      out += rest.substr(0, rest.find(":]") + 2);
      i += rest.find(":]") + 1;
    } else if (rest[0] == '[') {
      if (depth++ == 0) out += '[';
    } else if (rest[0] == ']' && depth > 0) {
      if (--depth == 0) out += ']';
    } else {
      out += rest[0];
    }
  }
  return out;
}

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 128> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

struct MatchScratch {
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

std::optional<ByteRange> search(const pcre2_code* code, std::string_view text, size_t from) {
  thread_local const MatchScratch scratch;
  // Sound patterns take a few steps a byte; this stops one that takes exponential time.
  pcre2_set_match_limit(scratch.context.get(),
                        std::min<size_t>(10'000'000 + 32 * text.size(), UINT32_MAX));
  const auto match = [&](uint32_t options) {
    return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, scratch.data.get(), scratch.context.get());
  };
  int result = match(0);
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = match(PCRE2_NO_JIT);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    fail<InvalidRequest>("the tokenizer's pattern failed on this text: {}", error_text(result));
  }
  const PCRE2_SIZE* found = pcre2_get_ovector_pointer(scratch.data.get());
  return ByteRange{found[0], found[1]};
}

}  // namespace

Pattern Pattern::regex(std::string_view source) { return {from_oniguruma(source), false}; }
Pattern Pattern::literal(std::string_view text) { return {text, true}; }

Pattern::Pattern(std::string_view source, bool literal) {
  const uint32_t options =
      literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            options | PCRE2_UTF, &error, &offset, nullptr));
  if (!code_) fail("the pattern {} is not valid: {}", source, error_text(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // if this fails, PCRE2 interprets
}

void Pattern::Free::operator()(pcre2_real_code_8* code) const { pcre2_code_free(code); }

Pattern::Matches::Matches(const Pattern& pattern, std::string_view text)
    : code_(pattern.code_.get()), text_(text), valid_{0, valid_utf8_prefix(text)} {}

std::optional<ByteRange> Pattern::Matches::next() {
  while (at_ < text_.size()) {
    const std::string_view run = text_.substr(valid_.begin, valid_.end - valid_.begin);
    if (const auto found =
            at_ < valid_.end ? search(code_, run, at_ - valid_.begin) : std::nullopt) {
      const ByteRange match{valid_.begin + found->begin, valid_.begin + found->end};
      at_ = match.end;
      if (match.begin == match.end && at_ < valid_.end) at_ += first_char(text_.substr(at_)).bytes;
      return match;
    }
    at_ = std::min(valid_.end + 1, text_.size());
    valid_ = {at_, at_ + valid_utf8_prefix(text_.substr(at_))};
  }
  return std::nullopt;
}

}  // namespace lanner
