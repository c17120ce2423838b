#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <unordered_map>
#include <variant>

#include "base/error.h"
#include "checkpoint/model_files.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/output/detokenizer.h"
#include "text/tokenizer/piece_matcher.h"
#include "text/tokenizer/spec.h"

namespace lanner {
namespace {

// Added tokens are looked for twice: in the text as given, and in what is left once normalized.
struct AddedTokenPasses {
  AddedTokenFinder raw, normalized;
};

TokenStrings token_bytes(const TokenizerSpec& spec) {
  TokenStrings all;
  std::string bytes;
  for (Token token = 0; token < spec.vocabulary.pieces.size(); ++token) {
    bytes.clear();
    append_unspelled(spec.spelling, spec.vocabulary.pieces[token], bytes);
    all.set(token, bytes);
  }
  for (const AddedToken& token : spec.added) {
    bytes.clear();
    const bool verbatim = token.special || spec.spelling == Spelling::kByteLevel;
    if (!verbatim) append_unspelled(spec.spelling, token.content, bytes);
    all.set(token.id, verbatim ? token.content : bytes);
  }
  return all;
}

std::vector<bool> special_flags(const TokenizerSpec& spec, int32_t size) {
  std::vector<bool> special(size);
  for (const AddedToken& token : spec.added) special[token.id] = token.special;
  return special;
}

TokenizerSpec read_spec(const ModelFiles& files) {
  if (files.gguf() != nullptr) return read_gguf_tokenizer(*files.gguf());
  const auto tokenizer = files.read("tokenizer.json");
  if (!tokenizer) {
    if (const auto tekken = files.read("tekken.json")) return read_tekken(*tekken);
    if (const auto ranks = files.read("tiktoken.model")) {
      return read_tiktoken(*ranks, files.read_json("tokenizer_config.json"));
    }
    fail("tokenizer.json is missing; Transformers' save_pretrained writes one from older files");
  }
  TokenizerSpec spec =
      read_json_tokenizer({*tokenizer, files.read("tokenizer_config.json").value_or(""),
                           files.read("special_tokens_map.json").value_or("")});
  if (files.read_json("sentence_bert_config.json").flag("do_lower_case")) {
    spec.normalizer.emplace(spec.normalizer.begin(), normalize::Lowercase{});
  }
  return spec;
}

using WordCutter = std::variant<Bpe, PieceMatcher>;

WordCutter make_cutter(VocabularySpec spec, const std::vector<bool>& reserved) {
  if (spec.kind == VocabularySpec::Kind::kBpe) return Bpe(std::move(spec), reserved);
  return PieceMatcher(std::move(spec), reserved);
}

// Calls `plain` with the text around the added tokens, and whether it begins the whole.
template <class Plain>
void split_added(const AddedTokenFinder& finder, std::string_view text,
                 std::span<const ByteRange> from_request, std::vector<Token>& out,
                 const Plain& plain) {
  size_t done = 0;
  while (const auto match = finder.find(text, done, from_request)) {
    if (match->range.begin > done) plain(text.substr(done, match->range.begin - done), done == 0);
    out.push_back(match->id);
    done = match->range.end;
  }
  if (done < text.size()) plain(text.substr(done), done == 0);
}

}  // namespace

struct Tokenizer::Parts {
  TokenStrings bytes;
  std::vector<bool> special;
  WordCutter cutter;
  TokenizerSpec spec;  // less what `cutter` took
  std::unordered_map<std::string_view, Token> added_by_bytes;
  AddedTokenPasses passes;
  // Normalization loses the ranges of a marked text, so there all markup is found before
  // it. Absent if that is so anyway.
  std::optional<AddedTokenPasses> marked_passes;
  AddedTokenFinder reply_markup;

  explicit Parts(TokenizerSpec from)
      : bytes(token_bytes(from)),
        special(special_flags(from, bytes.size())),
        cutter(make_cutter(std::move(from.vocabulary), special)),
        spec(std::move(from)),
        passes(make_passes(false)) {
    if (bytes.size() == 0) fail("the tokenizer has no tokens");
    for (const AddedToken& token : spec.added) {
      added_by_bytes[bytes[token.id]] = token.id;
      if (!token.is_markup()) continue;
      if (token.normalized && !marked_passes) marked_passes = make_passes(true);
      if (!token.special) reply_markup.add({.id = token.id, .content = token.content});
    }
    if (spec.eos && std::ranges::count(spec.end_tokens, *spec.eos) == 0) {
      spec.end_tokens.insert(spec.end_tokens.begin(), *spec.eos);
    }
    std::vector<Token> around_pairs;
    for (const PairPart& part : spec.pair) {
      if (part.token >= 0) around_pairs.push_back(part.token);
    }
    for (const auto* list : {&spec.prefix, &spec.suffix, &spec.end_tokens, &around_pairs}) {
      for (const Token token : *list) {
        if (!bytes.contains(token)) fail("special token {} is not in the vocabulary", token);
      }
    }
  }

  AddedTokenPasses make_passes(bool markup_first) const {
    AddedTokenPasses made;
    for (AddedToken token : spec.added) {
      const bool late = token.normalized && !(markup_first && token.is_markup());
      if (late) token.content = normalized(spec.normalizer, token.content);
      (late ? made.normalized : made.raw).add(std::move(token));
    }
    return made;
  }
};

Tokenizer Tokenizer::load(const ModelFiles& files) {
  try {
    return Tokenizer(read_spec(files));
  } catch (const Error& error) {
    const std::string path = files.path().string();
    if (std::string_view(error.what()).starts_with(path)) throw;
    fail("{}: {}", path, error.what());
  }
}

Tokenizer::Tokenizer(TokenizerSpec spec) : parts_(std::make_unique<Parts>(std::move(spec))) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  const TokenizerSpec& spec = parts_->spec;
  const bool marked = !options.from_request.empty() && parts_->marked_passes;
  const AddedTokenPasses& passes = marked ? *parts_->marked_passes : parts_->passes;

  std::vector<Token> out;
  const auto encode_word = std::visit(
      [&]<class Cutter>(const Cutter& cutter) -> std::function<void(std::string_view)> {
        return [&out, encoder = typename Cutter::Encoder(cutter)](std::string_view word) mutable {
          encoder.encode(word, out);
        };
      },
      parts_->cutter);
  split_added(passes.raw, text, options.from_request, out, [&](std::string_view raw, bool first) {
    split_added(passes.normalized, normalized(spec.normalizer, raw), {}, out,
                [&](std::string_view plain, bool first_within) {
                  for_each_word(spec.pre_tokenizer, plain, first && first_within, encode_word);
                });
  });
  if (options.add_special) return frame(out);
  return out;
}

std::vector<Token> Tokenizer::frame(std::span<const Token> text) const {
  std::vector<Token> out = parts_->spec.prefix;
  out.insert(out.end(), text.begin(), text.end());
  out.insert(out.end(), parts_->spec.suffix.begin(), parts_->spec.suffix.end());
  return out;
}

TypedTokens Tokenizer::frame(std::span<const Token> first, std::span<const Token> second) const {
  TypedTokens out;
  for (const PairPart& part : parts_->spec.pair) {
    std::span tokens(&part.token, 1);
    if (part.token < 0) tokens = part.token == kFirstText ? first : second;
    out.tokens.insert(out.tokens.end(), tokens.begin(), tokens.end());
    out.types.resize(out.tokens.size(), part.type);
  }
  return out;
}

std::string Tokenizer::decode(std::span<const Token> tokens, const DecodeOptions& options) const {
  Detokenizer detokenizer(*this, options);
  std::string text;
  for (const Token token : tokens) text += detokenizer.push(token);
  return text + detokenizer.finish();
}

int32_t Tokenizer::size() const { return parts_->bytes.size(); }

std::string_view Tokenizer::bytes(Token token) const {
  return parts_->bytes.contains(token) ? parts_->bytes[token] : std::string_view();
}

std::optional<Token> Tokenizer::find(std::string_view bytes) const {
  const auto added = parts_->added_by_bytes.find(bytes);
  if (added != parts_->added_by_bytes.end()) return added->second;
  std::string piece;
  append_spelled(parts_->spec.spelling, bytes, piece);
  const Token token = std::visit(
      [&](const auto& cutter) {
        const Token whole = cutter.pieces().find(piece);
        return whole == kNoToken && bytes.size() == 1 ? cutter.byte_token(bytes[0]) : whole;
      },
      parts_->cutter);
  if (token == kNoToken || parts_->bytes[token] != bytes) return std::nullopt;
  return token;
}

bool Tokenizer::is_special(Token token) const {
  return parts_->bytes.contains(token) && parts_->special[token];
}

const AddedTokenFinder& Tokenizer::reply_markup() const { return parts_->reply_markup; }

std::optional<Token> Tokenizer::bos() const { return parts_->spec.bos; }
std::optional<Token> Tokenizer::eos() const { return parts_->spec.eos; }
std::optional<Token> Tokenizer::pad() const { return parts_->spec.pad; }
std::span<const Token> Tokenizer::end_tokens() const { return parts_->spec.end_tokens; }
bool Tokenizer::adds_leading_space() const { return parts_->spec.adds_leading_space; }

}  // namespace lanner
