#pragma once

#include <variant>

#include "text/grammar/automaton.h"
#include "text/grammar/rule.h"

namespace lanner {

class Tokenizer;

struct RuleNode {
  struct Text {
    std::string text;
  };
  struct Markup {
    std::string text;
  };
  struct Regex {
    std::string pattern;
  };
  struct TextWithout {
    std::vector<std::string> markups;
  };
  struct Through {
    std::string markup;
  };
  struct Schema {
    std::shared_ptr<const Json> root;
    JsonOptions options;
  };
  struct Sequence {
    std::vector<Rule> parts;
  };
  struct Choice {
    std::vector<Rule> alternatives;
  };
  struct Repeat {
    Rule part;
    uint32_t min, max;
  };

  std::variant<Text, Markup, Token, Regex, TextWithout, Through, Schema, Sequence, Choice, Repeat>
      kind;
};

// The term for a rule, in this tokenizer's special tokens. Throws InvalidRequest.
Term compile_rule(Automaton& automaton, const Rule& rule, const Tokenizer& tokenizer);

}  // namespace lanner
