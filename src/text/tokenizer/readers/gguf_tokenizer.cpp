// Reads a GGUF's tokenizer. The file keeps only a name for the pre-tokenizer, so the patterns here
// are those of each model's own tokenizer.json.

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf_metadata.h"
#include "text/tokenizer/readers/merge_reader.h"
#include "text/tokenizer/spec.h"

namespace lanner {
namespace {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused };

constexpr std::string_view kContractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr std::string_view kWordLead = R"([^\r\n\p{L}\p{N}]?)";
constexpr std::string_view kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

std::string gpt4_words(std::string_view letters, int digits) {
  return str(R"({0}|{1}[{2}]+|\p{{N}}{{1,{3}}}| ?[^\s{2}\p{{N}}]+[\r\n]*|{4})", kContractions,
             kWordLead, letters, digits, kSpaces);
}

// Splits camel case too.
std::string gpt4o_words(std::string_view word_suffix, int digits) {
  return str(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|\p{{N}}{{1,{4}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})",
             kWordLead, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
             word_suffix, digits, kSpaces);
}

struct NamedPreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each splits what the one before it left
  bool ignore_merges = false, nfc = false, add_bos = false;
};

std::vector<NamedPreTokenizer> named_pre_tokenizers() {
  const std::string gpt2(kGpt2Words);
  return {
      {.names = {"gpt-2", "phi-2", "roberta-bpe", "exaone4", "granite-docling", "jais"},
       .patterns = {gpt2}},
      {.names = {"mpt", "olmo", "modern-bert"}, .patterns = {gpt2}, .nfc = true},
      {.names = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"},
       .patterns = {R"(\p{N})", gpt2}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3"},
       .patterns = {gpt4_words(R"(\p{L})", 3)},
       .ignore_merges = true,
       .add_bos = true},
      {.names = {"dbrx", "smaug-bpe", "glm4", "chatglm-bpe"},
       .patterns = {gpt4_words(R"(\p{L})", 3)}},
      {.names = {"qwen2", "deepseek-r1-qwen", "megrez"},
       .patterns = {gpt4_words(R"(\p{L})", 1)},
       .nfc = true},
      {.names = {"qwen35"}, .patterns = {gpt4_words(R"(\p{L}\p{M})", 1)}, .nfc = true},
      {.names = {"stablelm2"}, .patterns = {gpt4_words(R"(\p{L})", 1)}},
      {.names = {"gpt-4o", "llama4"},
       .patterns = {gpt4o_words(str("{}?", kContractions), 3)},
       .ignore_merges = true},
      {.names = {"tekken", "pixtral"},
       .patterns = {gpt4o_words("", 1)},
       .ignore_merges = true,
       .add_bos = true},
      {.names = {"bloom", "poro-chat", "gpt3-finnish"},
       .patterns = {R"( ?[^(\s|.,!?…。，、।۔،)]+)"}},
      {.names = {"falcon"}, .patterns = {R"([\p{P}$+<=>^`|~]+)", gpt2, "[0-9]{3}"}},
      {.names = {"deepseek-coder"},
       .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)",
                    R"([\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+)", R"(\p{N})"}},
      {.names = {"deepseek-llm"},
       .patterns =
           {R"([\r\n])", R"(\s?[\p{Lu}\p{Ll}\p{Lt}]+)",
            R"(\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+)",
            R"(\s+$)", R"([\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+)", R"(\p{N}+)"}},
      {.names = {"kimi-k2"}, .patterns = {kimi_words()}, .ignore_merges = true},
      {.names = {"deepseek-v3"},
       .patterns =
           {R"(\p{N}{1,3})", R"([\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+)",
            str(R"([!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+)"
                R"(| ?[\p{{P}}\p{{S}}]+[\r\n]*|{})",
                kSpaces)}},
  };
}

// Returns whether such a tokenizer adds a BOS if the file does not say.
bool set_up_byte_level(const GgufMetadata& gguf, TokenizerSpec& spec) {
  std::string_view name = gguf.string("tokenizer.ggml.pre").value_or("default");
  if (name == "default") {
    log_warning(str("{} names no pre-tokenizer; assuming GPT-2's", gguf.source()));
    name = "gpt-2";
  }
  for (const NamedPreTokenizer& known : named_pre_tokenizers()) {
    if (std::ranges::count(known.names, name) == 0) continue;
    if (known.nfc) spec.normalizer.emplace_back(normalize::Unicode{});
    for (const std::string& pattern : known.patterns) {
      spec.pre_tokenizer.emplace_back(pre_tokenize::Split{Pattern::regex(pattern)});
    }
    spec.pre_tokenizer.emplace_back(pre_tokenize::Spell{Spelling::kByteLevel});
    spec.vocabulary.ignore_merges = known.ignore_merges;
    return known.add_bos;
  }
  fail("the pre-tokenizer '{}' (tokenizer.ggml.pre) is not supported", name);
}

void set_up_sentence_piece(bool leading_space, TokenizerSpec& spec) {
  spec.spelling = Spelling::kSentencePiece;
  spec.adds_leading_space = leading_space;
  if (leading_space) spec.normalizer.emplace_back(normalize::Prepend{std::string(kMetaspace)});
  spec.pre_tokenizer.emplace_back(pre_tokenize::Spell{Spelling::kSentencePiece});
  spec.vocabulary.byte_fallback = spec.vocabulary.fuse_unknown = true;
}

void set_up_word_piece(const GgufMetadata& gguf, TokenizerSpec& spec) {
  const bool lowercase = gguf.boolean("tokenizer.ggml.normalizer.lowercase").value_or(true);
  add_bert_steps({}, gguf.boolean("tokenizer.ggml.normalizer.strip_accents").value_or(lowercase),
                 lowercase, spec.normalizer);
  spec.pre_tokenizer.emplace_back(pre_tokenize::Split{
      Pattern::regex(kBertWords), pre_tokenize::Delimiter::kRemoved, /*invert=*/true});
  spec.spelling = Spelling::kWordPiece;
  spec.adds_leading_space = true;
  spec.vocabulary.kind = VocabularySpec::Kind::kWordPiece;
}

void set_up_unigram(const GgufMetadata& gguf, TokenizerSpec& spec) {
  using namespace pre_tokenize;
  const auto map = gguf.values().find("tokenizer.ggml.precompiled_charsmap");
  if (map != gguf.values().end()) spec.normalizer.emplace_back(CharacterMap(map->second.bytes));
  auto& steps = spec.pre_tokenizer;
  if (gguf.boolean("tokenizer.ggml.remove_extra_whitespaces").value_or(false)) {
    steps.emplace_back(Split{Pattern::regex(R"(\s+)"), Delimiter::kRemoved});
  }
  steps.emplace_back(Spell{Spelling::kSentencePiece});
  spec.adds_leading_space = gguf.boolean("tokenizer.ggml.add_space_prefix").value_or(true);
  if (spec.adds_leading_space) steps.emplace_back(LeadingSpace{kMetaspace});
  steps.emplace_back(Split{Pattern::literal(kMetaspace), Delimiter::kMergedWithNext});
  spec.spelling = Spelling::kSentencePiece;
  spec.vocabulary.kind = VocabularySpec::Kind::kUnigram;
}

// A GGUF marks the pieces that start a word, where WordPiece marks the others.
std::string word_piece(std::string_view text) {
  const bool starts_word = text.starts_with(kMetaspace) && text != kMetaspace;
  return starts_word ? std::string(text.substr(kMetaspace.size()))
                     : str("{}{}", kContinuation, text);
}

void read_tokens(const GgufMetadata& gguf, bool gemma4, TokenizerSpec& spec) {
  const auto texts = gguf.strings("tokenizer.ggml.tokens");
  const auto types = gguf.integers("tokenizer.ggml.token_type");
  if (!types.empty() && types.size() != texts.size()) {
    fail("tokenizer.ggml.token_type has {} entries for {} tokens", types.size(), texts.size());
  }
  TokenStrings pieces;
  for (int64_t i = 0; i < std::ssize(texts); ++i) {
    const Token id = token_id(i);
    std::string_view text = texts[id];
    int64_t type = types.empty() ? int64_t{kNormal} : types[id];
    // Gemma 4's markers are special in its tokenizer.json, but converted as ordinary tokens.
    if (gemma4 && type == kUserDefined && (text.starts_with("<|") || text.ends_with("|>"))) {
      type = kControl;
    }
    if (spec.spelling == Spelling::kWordPiece && type == kNormal) {
      pieces.set(id, word_piece(text));
      continue;
    }
    if (spec.spelling == Spelling::kWordPiece && type == kUserDefined)
      text = text.substr(text.starts_with(kMetaspace) ? kMetaspace.size() : 0);
    pieces.set(id, type == kUnused ? "" : text);
    if (type == kUnknown && spec.spelling == Spelling::kSentencePiece) spec.vocabulary.unknown = id;
    if (type == kUnknown || type == kControl || type == kUserDefined) {
      spec.added.push_back(
          {.id = id, .content = std::string(text), .special = type != kUserDefined});
    }
  }
  spec.vocabulary.pieces = PieceTable(std::move(pieces));
}

void read_scores(const GgufMetadata& gguf, VocabularySpec& vocabulary) {
  const auto scores = gguf.numbers("tokenizer.ggml.scores");
  if (std::ssize(scores) != vocabulary.pieces.size()) {
    fail("tokenizer.ggml.scores has {} entries for {} tokens", scores.size(),
         vocabulary.pieces.size());
  }
  if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) {
    fail("tokenizer.ggml.scores holds a NaN");
  }
  vocabulary.scores = scores;
}

void read_merges(const GgufMetadata& gguf, VocabularySpec& vocabulary) {
  if (!gguf.has("tokenizer.ggml.merges")) fail("tokenizer.ggml.merges is missing");
  const auto merges = gguf.strings("tokenizer.ggml.merges");
  vocabulary.merges.reserve(merges.size());
  MergeReader reader(vocabulary);
  for (const std::string_view merge : merges) reader.add(merge);
  // Conversion respells some added tokens, whose merges then name nothing and are not needed.
  reader.finish();
}

std::optional<Token> named_token(const GgufMetadata& gguf, std::string_view name, int32_t size) {
  const std::string key = str("tokenizer.ggml.{}_token_id", name);
  const auto id = gguf.integer(key);
  if (!id || *id == -1 || *id == UINT32_MAX) return std::nullopt;
  if (*id < 0 || *id >= size) fail("{} is {}, but there are {} tokens", key, *id, size);
  return static_cast<Token>(*id);
}

// A GGUF keeps one EOS of the several that a generation config may list; the rest go by name.
void find_end_tokens(const GgufMetadata& gguf, TokenizerSpec& spec) {
  static constexpr std::string_view kNames[] = {"<|eot_id|>", "<|eom_id|>",      "<|end_of_text|>",
                                                "<|im_end|>", "<|endoftext|>",   "<end_of_turn>",
                                                "<eos>",      "<turn|>",         "<|return|>",
                                                "<|call|>",   "<|tool_response>"};
  const PieceTable& pieces = spec.vocabulary.pieces;
  const auto eot = named_token(gguf, "eot", pieces.size());
  const auto eom = named_token(gguf, "eom", pieces.size());
  // In Harmony, <|end|> closes one message of several in a turn.
  const bool harmony = pieces.find("<|return|>") != kNoToken;
  for (AddedToken& token : spec.added) {
    if (token.content == "<|end|>" && harmony) continue;
    if (token.id == eot || token.id == eom || token.id == spec.eos || token.content == "<|end|>" ||
        std::ranges::count(kNames, token.content) > 0) {
      token.special = true;
      spec.end_tokens.push_back(token.id);
    }
  }
}

// In Phi-3's tokenizer.json, most added tokens take the white space after them. A GGUF cannot say
// so.
void strip_as_phi3(TokenizerSpec& spec) {
  for (AddedToken& token : spec.added) {
    token.strip_right =
        token.content != "<unk>" && token.content != "<s>" && token.content != "<|endoftext|>";
  }
}

// The rules are a tokenizer.json that lacks a vocabulary and lists only some added tokens.
void apply_rules(std::string_view text, TokenizerSpec& spec) {
  Json file = parse_json(text, kTokenizerRulesKey);
  if (!file.is_object()) fail("{} must hold a JSON object", kTokenizerRulesKey);
  file["model"] = {{"vocab", Json::object({{"a", 0}})}, {"merges", Json::array()}};
  TokenizerSpec rules = read_json_tokenizer({dump_json(file)});
  if (file.contains("pre_tokenizer")) {
    spec.normalizer = std::move(rules.normalizer);
    spec.pre_tokenizer = std::move(rules.pre_tokenizer);
  }
  std::map<Token, const AddedToken*> by_id;
  for (const AddedToken& token : rules.added) by_id[token.id] = &token;
  for (AddedToken& token : spec.added) {
    const auto rule = by_id.find(token.id);
    if (rule == by_id.end()) continue;
    token.normalized = rule->second->normalized;
    token.single_word = rule->second->single_word;
    token.strip_left = rule->second->strip_left;
    token.strip_right = rule->second->strip_right;
  }
}

// BERT's text starts with [CLS] and ends with [SEP], whatever the file says of BOS and EOS.
void frame_as_bert(const GgufMetadata& gguf, TokenizerSpec& spec) {
  const auto find = [&](std::string_view key, std::optional<Token> other, std::string_view piece) {
    const PieceTable& pieces = spec.vocabulary.pieces;
    const Token token =
        named_token(gguf, key, pieces.size()).value_or(other.value_or(pieces.find(piece)));
    if (token == kNoToken) fail("tokenizer.ggml.{}_token_id is missing", key);
    return token;
  };
  spec.vocabulary.unknown = find("unknown", std::nullopt, "[UNK]");
  spec.prefix = {find("cls", spec.bos, "[CLS]")};
  spec.suffix = {find("seperator", spec.eos, "[SEP]")};  // so spelt in the format
  spec.pair = bert_pair(spec.prefix[0], spec.suffix[0]);
}

}  // namespace

// As gpt4o_words, but a run of Han characters is a word of its own.
std::string kimi_words() {
  return str(
      R"(\p{{sc=Han}}+|{0}{1}*{2}+{3}?|{0}{1}+{2}*{3}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{4})",
      kWordLead, R"((?:(?!\p{sc=Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]))",
      R"((?:(?!\p{sc=Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}]))", kContractions, kSpaces);
}

TokenizerSpec read_gguf_tokenizer(const GgufMetadata& gguf) {
  const auto model = gguf.string("tokenizer.ggml.model");
  if (!model) fail("there is no tokenizer (tokenizer.ggml.model)");
  const bool scored = model == "llama", gemma4 = model == "gemma4";
  TokenizerSpec spec;
  bool add_bos = true;
  if (model == "gpt2") {
    add_bos = set_up_byte_level(gguf, spec);
  } else if (scored || gemma4) {
    set_up_sentence_piece(gguf.boolean("tokenizer.ggml.add_space_prefix").value_or(scored), spec);
  } else if (model == "bert") {
    set_up_word_piece(gguf, spec);
  } else if (model == "t5") {
    set_up_unigram(gguf, spec);
  } else {
    fail("the tokenizer '{}' (tokenizer.ggml.model) is not one of gpt2, llama, gemma4, bert and t5",
         *model);
  }
  read_tokens(gguf, gemma4, spec);
  // Scores only approximate a list of merges, so lanner writes the list beside them.
  const bool lists_merges = gemma4 || model == "gpt2" || (scored && gguf.has(kTokenizerRulesKey));
  if (lists_merges) {
    read_merges(gguf, spec.vocabulary);
  } else if (scored || model == "t5") {
    read_scores(gguf, spec.vocabulary);
  }
  if (const auto rules = gguf.string(kTokenizerRulesKey)) {
    apply_rules(*rules, spec);
  } else if (scored && gguf.string("general.architecture") == "phi3") {
    strip_as_phi3(spec);
  }

  const int32_t size = spec.vocabulary.pieces.size();
  spec.bos = named_token(gguf, "bos", size);
  spec.eos = named_token(gguf, "eos", size);
  spec.pad = named_token(gguf, "padding", size);
  if (scored && size > 2) {  // SentencePiece's defaults
    spec.bos = spec.bos.value_or(1);
    spec.eos = spec.eos.value_or(2);
  }
  // Gemma 4 was trained with a BOS before every text, though many of its files say to add none.
  add_bos = gemma4 || gguf.boolean("tokenizer.ggml.add_bos_token").value_or(add_bos);
  if (spec.bos && add_bos) spec.prefix = {*spec.bos};
  if (spec.eos && gguf.boolean("tokenizer.ggml.add_eos_token").value_or(model == "t5")) {
    spec.suffix = {*spec.eos};
  }
  if (spec.bos && spec.eos) spec.pair = roberta_pair(*spec.bos, *spec.eos);
  if (model == "bert") frame_as_bert(gguf, spec);
  find_end_tokens(gguf, spec);
  return spec;
}

}  // namespace lanner
