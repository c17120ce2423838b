// Reads vocabularies that only rank their tokens: two neighbours merge if together they spell one,
// and the lowest rank goes first.
#include <charconv>
#include <map>
#include <sstream>

#include "base/base64.h"
#include "base/json.h"
#include "checkpoint/config.h"
#include "text/tokenizer/readers/json_cursor.h"
#include "text/tokenizer/spec.h"

namespace lanner {
namespace {

constexpr int kMaxTekkenSpecials = 65536;

// `ranked` has each token in base64, and they get the ids from `first_id` on.
TokenizerSpec ranked_spec(std::span<const std::string> ranked, int first_id,
                          std::vector<AddedToken> added, const std::string& pattern) {
  TokenizerSpec spec;
  TokenStrings pieces;
  for (const AddedToken& token : added) pieces.set(token.id, token.content);
  for (int rank = 0; rank < std::ssize(ranked); ++rank) {
    std::string piece;
    append_spelled(Spelling::kByteLevel, from_base64(ranked[rank], "a token"), piece);
    pieces.set(token_id(int64_t{first_id} + rank), piece);
  }
  for (Token id = 0; id < pieces.size(); ++id) spec.vocabulary.scores.push_back(-id);
  spec.vocabulary.pieces = PieceTable(std::move(pieces));
  spec.vocabulary.ignore_merges = true;
  spec.added = std::move(added);
  spec.pre_tokenizer.emplace_back(pre_tokenize::Split{Pattern::regex(pattern)});
  spec.pre_tokenizer.emplace_back(pre_tokenize::Spell{Spelling::kByteLevel});
  return spec;
}

std::optional<Token> added_named(const TokenizerSpec& spec, std::string_view content) {
  const auto found = std::ranges::find(spec.added, content, &AddedToken::content);
  return found == spec.added.end() ? std::nullopt : std::optional(found->id);
}

// Its special tokens come first, and those that it does not name are numbered.
std::vector<AddedToken> tekken_specials(const Json& listed, int count) {
  if (!listed.is_array()) fail("tekken.json lists no special_tokens, so it is too old a version");
  if (count > kMaxTekkenSpecials)
    fail("tekken.json has over {} special tokens", kMaxTekkenSpecials);
  std::vector<AddedToken> added;
  for (Token id = 0; id < count; ++id) added.push_back({id, str("<SPECIAL_{}>", id), true});
  for (const Json& entry : listed) {
    const Config token(entry, "tekken.json");
    const int rank = token.size("rank", 0);
    if (rank >= count) token.reject("rank", "is past default_num_special_tokens");
    added[rank].content = token.string("token_str");
  }
  return added;
}

}  // namespace

TokenizerSpec read_tekken(std::string_view text) {
  Json rest = Json::object();
  std::vector<std::string> ranked;
  std::string scratch;
  JsonCursor cursor(text);
  cursor.members([&](std::string_view key) {
    if (key != "vocab") {
      rest[std::string(key)] = parse_json(cursor.skip(), "tekken.json");
      return;
    }
    cursor.elements([&] {
      ranked.emplace_back();
      cursor.members([&](std::string_view field) {
        if (field == "token_bytes") {
          ranked.back() = cursor.string(scratch);
        } else {
          cursor.skip();
        }
      });
    });
  });
  cursor.expect_end();

  const Config config = Config(rest, "tekken.json").section("config");
  const int specials = config.size("default_num_special_tokens");
  const int used = config.size("default_vocab_size") - specials;
  if (used < 1 || used > std::ssize(ranked))
    config.reject("default_vocab_size", "does not fit the vocab");
  TokenizerSpec spec =
      ranked_spec(std::span(ranked).first(used), specials,
                  tekken_specials(rest["special_tokens"], specials), config.string("pattern"));
  spec.bos = added_named(spec, "<s>");
  spec.eos = added_named(spec, "</s>");
  spec.pad = added_named(spec, "<pad>");
  if (spec.bos) spec.prefix = {*spec.bos};
  return spec;
}

// The pattern is only in the tokenizer's Python code, which its class stands for here.
TokenizerSpec read_tiktoken(const std::string& text, const Config& settings) {
  if (settings.string("tokenizer_class", "") != "TikTokenTokenizer") {
    settings.reject("tokenizer_class", "is not Kimi's, and lanner reads no other tiktoken.model");
  }
  std::vector<std::string> ranked;
  std::istringstream lines(text);
  std::string token;
  for (int64_t rank = 0; lines >> token; ranked.push_back(token)) {
    if (!(lines >> rank) || rank != std::ssize(ranked)) {
      fail("line {} of tiktoken.model is not a token and the next rank", ranked.size() + 1);
    }
  }

  std::vector<AddedToken> added;
  const Config listed = settings.section("added_tokens_decoder");
  for (const auto& entry : listed.json().items()) {
    const std::string& key = entry.key();
    int64_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id < std::ssize(ranked)) listed.reject(key, "is not an id after the ranked tokens");
    const Config own = listed.section(key);
    added.push_back({token_id(id), own.string("content"), own.flag("special")});
  }
  TokenizerSpec spec = ranked_spec(ranked, 0, std::move(added), kimi_words());
  spec.bos = added_named(spec, settings.string("bos_token", ""));
  spec.eos = added_named(spec, settings.string("eos_token", ""));
  spec.pad = added_named(spec, settings.string("pad_token", ""));
  return spec;
}

}  // namespace lanner
