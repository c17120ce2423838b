#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace lanner::jinja {

struct Expression {
  // With the operands of each.
  enum class Kind : uint8_t {
    Literal,
    Variable,
    List,         // items
    Tuple,        // items
    Dict,         // key, value, key, value...
    Attribute,    // subject
    Item,         // subject, key
    Slice,        // subject, start, stop, step
    Call,         // callee, arguments
    Filter,       // subject, arguments
    Test,         // subject, arguments
    Keyword,      // value; a named argument
    Not,          // operand
    And,          // left, right
    Or,           // left, right
    Binary,       // left, right
    Comparison,   // the first operand, then a Relation for each further one
    Relation,     // right
    Conditional,  // condition, then, otherwise
    Captured,     // the text of the block that a filter is applied to
  };

  Kind kind = Kind::Literal;
  std::vector<Expression> operands;
  std::string name;
  Value literal;
  Operator op = Operator::Add;
  int nesting = 0;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  // With the expressions and the blocks of each.
  enum class Kind : uint8_t {
    Print,     // value
    If,        // a condition for each block but the `else`
    For,       // target, sequence, condition; body, else
    Set,       // target, value
    SetBlock,  // target, filters; body
    Filter,    // filters; body
    With,      // target, value, target, value...; body
    Macro,     // a Keyword for each parameter, with its default if it has one; body
    Call,      // call; a Macro named "caller"
    Break,
    Continue,
  };

  Kind kind = Kind::Print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  std::string name;
  bool recursive = false;
};

// Throws TemplateError, with the line.
Block parse(std::string_view source);

}  // namespace lanner::jinja
