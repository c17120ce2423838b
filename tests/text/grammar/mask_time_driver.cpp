// mask_time_driver MODEL: a benchmark. Times each mask along a typical output of a few grammars,
// each compiled afresh, as for a new request.

#include <algorithm>
#include <cstdio>
#include <ctime>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/model_files.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace lanner {
namespace {

constexpr int kRepeats = 20;

constexpr const char* kOrder = R"({
  "type": "object", "required": ["id", "customer", "placed", "items"], "additionalProperties": ADDITIONAL,
  "properties": {
    "id": {"type": "string", "pattern": "^[A-Z]{3}-\\d{4}$"},
    "customer": {"type": "string"LIMIT},
    "placed": {"type": "string", "format": "date-time"},
    "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
    "note": {"anyOf": [{"type": "string"LIMIT}, {"type": "null"}]}},
  "$defs": {"item": {
    "type": "object", "required": ["name", "count"], "additionalProperties": ADDITIONAL,
    "properties": {
      "name": {"type": "string"LIMIT},
      "count": {"type": "integer", "minimum": 1, "maximum": 99},
      "price": {"type": "number", "exclusiveMinimum": 0},
      "size": {"enum": ["small", "medium", "large"]}}}}})";

constexpr const char* kOutput = R"({
  "id": "ORD-2841",
  "customer": "Zoë Fernández",
  "placed": "2025-03-14T09:26:53Z",
  "items": [
    {"name": "Cast iron pan with a wooden handle", "count": 1, "price": 42.5, "size": "large"},
    {"name": "Linen kitchen towel, blue stripes", "count": 12, "price": 3.99}
  ],
  "note": "Please leave the parcel with the neighbour at number 14 if nobody answers the door, and send a message once it has been delivered. The bell is broken, so knock loudly."
})";

Rule order(std::string_view additional, std::string_view length_limit) {
  std::string text = kOrder;
  for (const auto& [from, to] : {std::pair{"ADDITIONAL", additional}, {"LIMIT", length_limit}}) {
    for (size_t at = 0; (at = text.find(from)) != std::string::npos;) {
      text.replace(at, std::string_view(from).size(), to);
    }
  }
  return Rule::json(parse_json(text, "the schema"));
}

// Processor time, which a busy machine does not inflate.
template <class Work>
double microseconds(const Work& work) {
  timespec start{}, end{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  work();
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  return static_cast<double>((end.tv_sec - start.tv_sec) * 1'000'000'000 + end.tv_nsec -
                             start.tv_nsec) /
         1000;
}

double percentile(std::vector<double>& times, size_t percent) {
  std::ranges::sort(times);
  return times[times.size() * percent / 100];
}

void measure(const char* name, const Rule& rule, const std::vector<Token>& output,
             const GrammarVocabulary& vocabulary) {
  std::vector<uint32_t> mask(vocabulary.mask_words());
  std::vector<double> compiles, masks;
  for (int i = 0; i < kRepeats; ++i) {
    std::optional<GrammarMatcher> matcher;
    compiles.push_back(microseconds([&] { matcher.emplace(Grammar(rule, vocabulary)); }));
    for (const Token token : output) {
      masks.push_back(microseconds([&] { matcher->fill_mask(mask); }));
      if (!matcher->advance(token)) fail("{} refuses its output", name);
    }
  }
  std::printf("%-24s %8.0f %8.1f %8.1f %8.1f\n", name, percentile(compiles, 50),
              percentile(masks, 50), percentile(masks, 90), percentile(masks, 99));
}

}  // namespace
}  // namespace lanner

int main(int argc, char** argv) {
  using namespace lanner;
  if (argc != 2) return 2;
  std::optional<Tokenizer> tokenizer;
  const double load = microseconds([&] { tokenizer = Tokenizer::load(ModelFiles(argv[1])); });
  const GrammarVocabulary vocabulary(*tokenizer, tokenizer->size(), tokenizer->end_tokens());
  const double index = microseconds([&] { const Grammar first(Rule::text("a"), vocabulary); });
  std::printf("%d tokens, loaded in %.0f ms, indexed in %.0f ms\n", tokenizer->size(), load / 1000,
              index / 1000);
  std::printf("%-24s %8s %8s %8s %8s\n", "microseconds", "compile", "median", "90%", "99%");
  const std::vector<Token> output = tokenizer->encode(kOutput);
  measure("any JSON", Rule::any_json(), output, vocabulary);
  measure("strict schema", order("false", ""), output, vocabulary);
  measure("with further keys", order("true", ""), output, vocabulary);
  measure("with maxLength", order("false", R"(, "maxLength": 200)"), output, vocabulary);
  measure("regular expression", Rule::regex(R"(\{[^@]+\})"), output, vocabulary);
  // A wide class that is not all of plain text, with a new state at each character.
  measure("counted class", Rule::regex("[a-zA-Z ]{1,200}"),
          tokenizer->encode("Please leave the parcel with the neighbour if nobody answers"),
          vocabulary);
  measure("short counted class", Rule::regex("[a-zA-Z ]{1,20}"),
          tokenizer->encode("Please knock loudly"), vocabulary);
}
