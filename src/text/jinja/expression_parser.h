#pragma once

#include <span>
#include <string>
#include <string_view>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace lanner::jinja {

// Reads lexemes in order, and expressions from them by recursive descent.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::span<const Lexeme> lexemes) : lexemes_(lexemes) {}

 protected:
  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& next();
  // A word is a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string expect(Lexeme::Kind kind, std::string_view wanted);
  [[noreturn]] void reject(std::string_view problem) const;
  [[noreturn]] void unexpected(std::string_view wanted) const;

  Expression expression();
  Expression disjunction();  // stops before `if`
  Expression postfixed();    // stops before any operator
  // One `part`, or a tuple of them if there are commas.
  Expression tuple_of(Expression (ExpressionParser::*part)());
  Expression filtered(Expression subject);  // from just after a bar

  // Counts one level of nesting while it lives.
  class Nested {
   public:
    explicit Nested(ExpressionParser& parser);
    Nested(const Nested&) = delete;
    ~Nested() { --parser_.nesting_; }

   private:
    ExpressionParser& parser_;
  };

 private:
  template <class... Operands>
  Expression node(Expression::Kind kind, Operands... operands) const;
  void add(Expression& parent, Expression operand) const;
  Expression binary(Operator op, Expression left, Expression right) const;

  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int level);
  Expression signed_operand();
  Expression primary();
  Expression number();
  Expression subscripted(Expression subject);
  Expression tested(Expression subject);
  Expression with_arguments(Expression call);
  template <class Read>
  void read_until(std::string_view close, Read read_item);

  std::span<const Lexeme> lexemes_;
  size_t position_ = 0;
  int nesting_ = 0;
};

}  // namespace lanner::jinja
