#include "text/tokenizer/pre_tokenizer.h"

#include <string>

namespace lanner {
namespace {

using pre_tokenize::Delimiter;

// Whether a span joins the one before it, given which of the two are delimiters.
bool joins(Delimiter rule, bool previous, bool current) {
  switch (rule) {
    case Delimiter::kMergedWithPrevious: return current && !previous;
    case Delimiter::kMergedWithNext: return previous && !current;
    case Delimiter::kContiguous: return previous == current;
    case Delimiter::kIsolated:
    case Delimiter::kRemoved: break;
  }
  return false;
}

template <class Take>
void split(const pre_tokenize::Split& step, std::string_view text, const Take& take) {
  ByteRange piece;
  bool after_delimiter = false;
  const auto add_span = [&](size_t end, bool matched) {
    const bool delimiter = matched != step.invert;
    if (!joins(step.delimiter, after_delimiter, delimiter)) {
      take(piece);
      piece.begin = piece.end;
    }
    piece.end = end;
    if (delimiter && step.delimiter == Delimiter::kRemoved) piece.begin = end;
    after_delimiter = delimiter;
  };
  for (Pattern::Matches matches(step.pattern, text); const auto match = matches.next();) {
    if (match->begin > piece.end) add_span(match->begin, false);
    add_span(match->end, true);
  }
  if (piece.end < text.size()) add_span(text.size(), false);
  take(piece);
}

}  // namespace

void for_each_word(std::span<const PreTokenizerStep> steps, std::string_view text, bool starts_text,
                   const std::function<void(std::string_view)>& take) {
  if (text.empty()) return;
  if (steps.empty()) return take(text);
  const auto later = steps.subspan(1);
  if (const auto* step = std::get_if<pre_tokenize::Split>(steps.data())) {
    return split(*step, text, [&](ByteRange piece) {
      for_each_word(later, text.substr(piece.begin, piece.end - piece.begin),
                    starts_text && piece.begin == 0, take);
    });
  }
  std::string changed;
  if (const auto* step = std::get_if<pre_tokenize::Spell>(steps.data())) {
    append_spelled(step->spelling, text, changed);
  } else {
    const auto& [space, first_piece_only] = std::get<pre_tokenize::LeadingSpace>(steps[0]);
    if (!text.starts_with(space) && (starts_text || !first_piece_only)) changed = space;
    changed += text;
  }
  for_each_word(later, changed, starts_text, take);
}

}  // namespace lanner
