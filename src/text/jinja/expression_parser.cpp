#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace lanner::jinja {
namespace {

using Kind = Expression::Kind;

struct Spelling {
  std::string_view symbol;
  Operator op;
  int level;  // a higher one binds more tightly
};

constexpr int kComparisonLevel = 0, kTightestLevel = 4;
constexpr Spelling kOperators[] = {
    {"==", Operator::Equal, 0},       {"!=", Operator::NotEqual, 0},
    {"<", Operator::Less, 0},         {"<=", Operator::LessEqual, 0},
    {">", Operator::Greater, 0},      {">=", Operator::GreaterEqual, 0},
    {"in", Operator::In, 0},          {"+", Operator::Add, 1},
    {"-", Operator::Subtract, 1},     {"~", Operator::Concatenate, 2},
    {"*", Operator::Multiply, 3},     {"/", Operator::Divide, 3},
    {"//", Operator::FloorDivide, 3}, {"%", Operator::Modulo, 3},
    {"**", Operator::Power, 4},
};

std::optional<Operator> operator_at(const Lexeme& lexeme, int level) {
  if (lexeme.kind == Lexeme::Kind::String) return std::nullopt;
  for (const Spelling& spelling : kOperators) {
    if (spelling.level == level && spelling.symbol == lexeme.text) return spelling.op;
  }
  return std::nullopt;
}

Expression literal(Value value) { return {.literal = std::move(value)}; }

}  // namespace

ExpressionParser::Nested::Nested(ExpressionParser& parser) : parser_(parser) {
  if (++parser.nesting_ > kMaxNesting / 2) parser.reject("it is nested too deeply");
}

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(position_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::next() {
  const Lexeme& lexeme = peek();
  ++position_;
  return lexeme;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::Name || lexeme.kind == Lexeme::Kind::Symbol) &&
         lexeme.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  const bool found = at(word);
  position_ += found;
  return found;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(str("'{}'", word));
}

std::string ExpressionParser::expect(Lexeme::Kind kind, std::string_view wanted) {
  if (peek().kind != kind) unexpected(wanted);
  return next().text;
}

void ExpressionParser::reject(std::string_view problem) const {
  fail<TemplateError>("line {}: {}", peek().line, problem);
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  if (peek().kind == Lexeme::Kind::End) reject(str("expected {}, but the template ends", wanted));
  reject(str("expected {}, not '{}'", wanted, peek().text.substr(0, 40)));
}

template <class... Operands>
Expression ExpressionParser::node(Kind kind, Operands... operands) const {
  Expression made{.kind = kind};
  (add(made, std::move(operands)), ...);
  return made;
}

void ExpressionParser::add(Expression& parent, Expression operand) const {
  parent.nesting = std::max(parent.nesting, operand.nesting + 1);
  if (parent.nesting > kMaxNesting) reject("an expression is too long");
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::binary(Operator op, Expression left, Expression right) const {
  Expression made = node(Kind::Binary, std::move(left), std::move(right));
  made.op = op;
  return made;
}

template <class Read>
void ExpressionParser::read_until(std::string_view close, Read read_item) {
  while (!at(close)) {
    read_item();
    if (!accept(",")) break;
  }
  expect(close);
}

Expression ExpressionParser::tuple_of(Expression (ExpressionParser::*part)()) {
  Expression first = (this->*part)();
  if (!at(",")) return first;
  Expression tuple = node(Kind::Tuple, std::move(first));
  while (accept(",") && !at(")") && peek().kind != Lexeme::Kind::TagEnd)
    add(tuple, (this->*part)());
  return tuple;
}

Expression ExpressionParser::expression() {
  const Nested nested(*this);
  Expression value = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    value = node(Kind::Conditional, std::move(condition), std::move(value),
                 accept("else") ? expression() : literal({}));
  }
  return value;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (accept("or")) left = node(Kind::Or, std::move(left), conjunction());
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (accept("and")) left = node(Kind::And, std::move(left), negation());
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nested nested(*this);
  return node(Kind::Not, negation());
}

Expression ExpressionParser::comparison() {
  Expression left = arithmetic(kComparisonLevel + 1);
  Expression chain{.kind = Kind::Comparison};
  add(chain, std::move(left));
  while (true) {
    const bool not_in = at("not") && at("in", 1);
    const auto op = not_in ? Operator::NotIn : operator_at(peek(), kComparisonLevel);
    if (!op) break;
    position_ += 1 + not_in;
    Expression relation = node(Kind::Relation, arithmetic(kComparisonLevel + 1));
    relation.op = *op;
    add(chain, std::move(relation));
  }
  return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
}

Expression ExpressionParser::arithmetic(int level) {
  if (level > kTightestLevel) {
    Expression subject = signed_operand();
    while (at("|") || at("is")) {
      subject = next().text == "|" ? filtered(std::move(subject)) : tested(std::move(subject));
    }
    return subject;
  }
  Expression left = arithmetic(level + 1);
  while (const auto op = operator_at(peek(), level)) {
    next();
    left = binary(*op, std::move(left), arithmetic(level + 1));
  }
  return left;
}

Expression ExpressionParser::signed_operand() {
  if (!at("-") && !at("+")) return postfixed();
  const Nested nested(*this);
  const Operator op = next().text == "-" ? Operator::Subtract : Operator::Add;
  return binary(op, literal(int64_t{0}), signed_operand());
}

Expression ExpressionParser::postfixed() {
  Expression subject = primary();
  while (true) {
    if (at("(")) {
      subject = with_arguments(node(Kind::Call, std::move(subject)));
    } else if (accept("[")) {
      subject = subscripted(std::move(subject));
    } else if (!accept(".")) {
      return subject;
    } else if (peek().kind == Lexeme::Kind::Integer) {
      subject = node(Kind::Item, std::move(subject), number());
    } else {
      subject = node(Kind::Attribute, std::move(subject));
      subject.name = expect(Lexeme::Kind::Name, "a name");
    }
  }
}

Expression ExpressionParser::subscripted(Expression subject) {
  const auto bound = [&] { return at(":") || at("]") ? literal(Value::none()) : expression(); };
  Expression made = node(Kind::Item, std::move(subject), bound());
  if (accept(":")) {
    made.kind = Kind::Slice;
    add(made, bound());
    accept(":");
    add(made, bound());
  }
  expect("]");
  return made;
}

Expression ExpressionParser::primary() {
  const Lexeme::Kind kind = peek().kind;
  if (kind == Lexeme::Kind::Integer || kind == Lexeme::Kind::Float) return number();
  if (kind == Lexeme::Kind::String) {
    Text text;
    while (peek().kind == Lexeme::Kind::String) text.append(next().text);
    return literal(std::move(text));
  }
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal(Value::none());
  if (kind == Lexeme::Kind::Name) return {.kind = Kind::Variable, .name = next().text};

  Expression made{.kind = Kind::Tuple};
  if (accept("(")) {
    if (!at(")")) made = tuple_of(&ExpressionParser::expression);
    expect(")");
  } else if (accept("[")) {
    made.kind = Kind::List;
    read_until("]", [&] { add(made, expression()); });
  } else if (accept("{")) {
    made.kind = Kind::Dict;
    read_until("}", [&] {
      add(made, expression());
      expect(":");
      add(made, expression());
    });
  } else {
    unexpected("an expression");
  }
  return made;
}

Expression ExpressionParser::number() {
  const Lexeme& lexeme = next();
  const auto read = [&](auto value) {
    const char* digits = lexeme.text.data();
    if (std::from_chars(digits, digits + lexeme.text.size(), value).ec != std::errc()) {
      reject("a number is too large");
    }
    return literal(value);
  };
  return lexeme.kind == Lexeme::Kind::Float ? read(0.0) : read(int64_t{0});
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!accept("(")) return call;
  read_until(")", [&] {
    if (peek().kind != Lexeme::Kind::Name || !at("=", 1)) return add(call, expression());
    Expression keyword{.kind = Kind::Keyword, .name = next().text};
    next();
    add(keyword, expression());
    add(call, std::move(keyword));
  });
  return call;
}

Expression ExpressionParser::filtered(Expression subject) {
  Expression filter = node(Kind::Filter, std::move(subject));
  filter.name = expect(Lexeme::Kind::Name, "a filter");
  return with_arguments(std::move(filter));
}

Expression ExpressionParser::tested(Expression subject) {
  const bool negated = accept("not");
  Expression test = node(Kind::Test, std::move(subject));
  test.name = expect(Lexeme::Kind::Name, "a test");
  const bool operand_follows =
      (peek().kind >= Lexeme::Kind::Name && peek().kind <= Lexeme::Kind::Float) || at("[") ||
      at("{");
  if (operand_follows && !at("else") && !at("or") && !at("and")) {
    add(test, postfixed());
  } else {
    test = with_arguments(std::move(test));
  }
  return negated ? node(Kind::Not, std::move(test)) : std::move(test);
}

}  // namespace lanner::jinja
