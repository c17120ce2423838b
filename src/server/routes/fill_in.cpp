#include "server/routes/fill_in.h"

#include <algorithm>

#include "engine/run/prompt_length.h"

namespace lanner {
namespace {

struct GapMarkers {
  std::string_view prefix, suffix;
  std::string_view middle;  // with none, the suffix comes first and the prefix runs into the middle
};

constexpr GapMarkers kGapMarkers[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},
    {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"},
    {"[PREFIX]", "[SUFFIX]", ""},
};
constexpr std::string_view kFileSeparators[] = {"<|file_sep|>", "<file_sep>", "<|file_separator|>"};
// A chat model's own end tokens are only those of a turn.
constexpr std::string_view kEndsOfMiddle[] = {"<|endoftext|>", "<|fim_pad|>", "<fim_pad>",
                                              "<|repo_name|>", "<repo_name>"};

const GapMarkers* markers_of(const Tokenizer& tokenizer) {
  const auto* found = std::ranges::find_if(kGapMarkers, [&](const GapMarkers& markers) {
    return tokenizer.find(markers.prefix) && tokenizer.find(markers.suffix) &&
           (markers.middle.empty() || tokenizer.find(markers.middle));
  });
  return found == std::end(kGapMarkers) ? nullptr : found;
}

MarkedText spell_gap(const Gap& gap, const GapMarkers& markers, std::string_view separator) {
  MarkedText marked;
  const auto add = [&](std::string_view marker, std::string_view text) {
    const size_t begin = marked.text.append(marker).size();
    const size_t end = marked.text.append(text).size();
    if (end > begin) marked.from_request.push_back({begin, end});
  };
  for (const auto& [name, text] : gap.other_files) {
    add(separator, name + '\n' + text + (separator.empty() ? "\n\n" : ""));
  }
  if (!gap.other_files.empty() && !separator.empty()) add(separator, "\n");
  if (markers.middle.empty()) add(markers.suffix, gap.suffix);
  add(markers.prefix, gap.prefix);
  if (!markers.middle.empty()) add(markers.suffix, gap.suffix);
  marked.text += markers.middle;
  return marked;
}

}  // namespace

bool can_fill_in(const Tokenizer& tokenizer) { return markers_of(tokenizer) != nullptr; }

std::vector<Token> fill_in_prompt(const Gap& gap, const RequestField& field,
                                  const ServedModel& model, Request& request) {
  const Tokenizer& tokenizer = model.text.tokenizer;
  const GapMarkers* markers = markers_of(tokenizer);
  if (!markers) field.reject("needs a model with tokens for fill-in-the-middle, and this has none");
  const auto end_at = [&](std::string_view name) {
    const std::optional<Token> token = name.empty() ? std::nullopt : tokenizer.find(name);
    if (token && std::ranges::count(request.stop_tokens, *token) == 0)
      request.stop_tokens.push_back(*token);
    return token.has_value();
  };
  std::string_view separator;
  for (const std::string_view name : kFileSeparators) separator = end_at(name) ? name : separator;
  for (const std::string_view name : kEndsOfMiddle) end_at(name);
  for (const std::string_view name : {markers->prefix, markers->suffix, markers->middle})
    end_at(name);

  std::vector<Token> start = tokenizer.frame(std::span<const Token>());
  start.resize(!start.empty() && start[0] == tokenizer.bos() ? 1 : 0);
  // Half of the other files go at a time, until a quarter of the context is left for the middle.
  for (Gap kept = gap;; kept.other_files = kept.other_files.last(kept.other_files.size() / 2)) {
    const MarkedText marked = spell_gap(kept, *markers, separator);
    const EncodeOptions options{.from_request = marked.from_request};
    const std::vector<Token> tokens =
        kept.other_files.empty()
            ? encode_prompt(tokenizer, marked.text, model.context, options)
            : encode_start(tokenizer, marked.text, model.context, options).tokens;
    if (!kept.other_files.empty() && std::ssize(tokens) > model.context / 4 * 3) continue;
    start.insert(start.end(), tokens.begin(), tokens.end());
    return start;
  }
}

}  // namespace lanner
