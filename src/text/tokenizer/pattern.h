#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "text/tokenizer/marked_text.h"

struct pcre2_real_code_8;

namespace lanner {

// A regular expression as tokenizer.json writes them, which is Oniguruma's dialect.
class Pattern {
 public:
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

  // The matches in one text, from left to right. Bytes that are not UTF-8 never match.
  class Matches {
   public:
    Matches(const Pattern& pattern, std::string_view text);
    std::optional<ByteRange> next();

   private:
    const pcre2_real_code_8* code_;
    std::string_view text_;
    ByteRange valid_;  // the run of valid UTF-8 being searched
    size_t at_ = 0;
  };

 private:
  struct Free {
    void operator()(pcre2_real_code_8* code) const;
  };
  Pattern(std::string_view source, bool literal);

  std::unique_ptr<pcre2_real_code_8, Free> code_;
};

}  // namespace lanner
