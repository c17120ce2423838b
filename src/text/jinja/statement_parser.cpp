#include <algorithm>
#include <initializer_list>

#include "text/jinja/expression_parser.h"

namespace lanner::jinja {
namespace {

class StatementParser : ExpressionParser {
  using Kind = Statement::Kind;

 public:
  using ExpressionParser::ExpressionParser;

  // Stops at the keyword of the first tag that is one of `ends`, or at the template's end if there
  // are none.
  Block block(std::initializer_list<std::string_view> ends) {
    const Nested nested(*this);
    Block statements;
    while (peek().kind != Lexeme::Kind::End) {
      const Lexeme& lexeme = next();
      Statement statement{.line = lexeme.line};
      if (lexeme.kind == Lexeme::Kind::Data) {
        statement.expressions.push_back({.literal = Text(lexeme.text)});
      } else {
        if (lexeme.kind == Lexeme::Kind::PrintBegin) {
          statement.expressions.push_back(value());
        } else if (std::ranges::any_of(ends, [&](std::string_view end) { return at(end); })) {
          return statements;
        } else {
          read_statement(statement);
        }
        end_tag();
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) unexpected(str("'{}'", *ends.begin()));
    return statements;
  }

 private:
  void end_tag() { expect(Lexeme::Kind::TagEnd, "the end of the tag"); }
  Expression value() { return tuple_of(&StatementParser::expression); }

  // From the end of the opening tag to just after the closing keyword, which is returned.
  std::string read_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    accept(":");
    end_tag();
    statement.blocks.push_back(block(ends));
    return next().text;
  }

  void read_statement(Statement& statement) {
    const std::string keyword = expect(Lexeme::Kind::Name, "a tag's name");
    if (keyword == "if") return read_if(statement);
    if (keyword == "for") return read_for(statement);
    if (keyword == "set") return read_set(statement);
    if (keyword == "with") return read_with(statement);
    if (keyword == "call") return read_call(statement);
    if (keyword == "macro") {
      statement = macro_header(expect(Lexeme::Kind::Name, "a name"));
      read_macro_body(statement, "endmacro");
    } else if (keyword == "filter") {
      statement.kind = Kind::Filter;
      statement.expressions.push_back(filters(filtered({.kind = Expression::Kind::Captured})));
      read_body(statement, {"endfilter"});
    } else if (keyword == "generation") {  // marks the assistant's words, for training
      statement.kind = Kind::With;
      read_body(statement, {"endgeneration"});
    } else if (keyword == "break" || keyword == "continue") {
      if (!in_loop_) reject(str("'{}' is outside any loop", keyword));
      statement.kind = keyword == "break" ? Kind::Break : Kind::Continue;
    } else {
      reject(str("the tag '{}' is unknown or out of place", keyword.substr(0, 40)));
    }
  }

  void read_if(Statement& statement) {
    statement.kind = Kind::If;
    std::string end = "elif";
    while (end == "elif") {
      statement.expressions.push_back(value());
      end = read_body(statement, {"endif", "elif", "else"});
    }
    if (end == "else") read_body(statement, {"endif"});
  }

  void read_for(Statement& statement) {
    statement.kind = Kind::For;
    statement.expressions.push_back(target());
    expect("in");
    statement.expressions.push_back(tuple_of(&StatementParser::disjunction));
    if (accept("if")) statement.expressions.push_back(expression());
    statement.recursive = accept("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    const std::string end = read_body(statement, {"endfor", "else"});
    in_loop_ = was_in_loop;
    if (end == "else") read_body(statement, {"endfor"});
  }

  void read_set(Statement& statement) {
    statement.expressions.push_back(target());
    statement.kind = accept("=") ? Kind::Set : Kind::SetBlock;
    statement.expressions.push_back(
        statement.kind == Kind::Set ? value() : filters({.kind = Expression::Kind::Captured}));
    if (statement.kind == Kind::SetBlock) read_body(statement, {"endset"});
  }

  void read_with(Statement& statement) {
    statement.kind = Kind::With;
    while (peek().kind != Lexeme::Kind::TagEnd) {
      if (!statement.expressions.empty()) expect(",");
      statement.expressions.push_back(target());
      expect("=");
      statement.expressions.push_back(expression());
    }
    read_body(statement, {"endwith"});
  }

  void read_call(Statement& statement) {
    statement.kind = Kind::Call;
    Statement caller = macro_header("caller");
    statement.expressions.push_back(expression());
    if (statement.expressions[0].kind != Expression::Kind::Call) reject("expected a call");
    read_macro_body(caller, "endcall");
    statement.blocks.emplace_back().push_back(std::move(caller));
  }

  Statement macro_header(std::string name) {
    Statement macro{.kind = Kind::Macro, .line = peek().line, .name = std::move(name)};
    if (!accept("(")) return macro;
    while (!accept(")")) {
      if (!macro.expressions.empty()) expect(",");
      Expression parameter{.kind = Expression::Kind::Keyword,
                           .name = expect(Lexeme::Kind::Name, "a parameter")};
      if (accept("=")) parameter.operands.push_back(expression());
      macro.expressions.push_back(std::move(parameter));
    }
    return macro;
  }

  void read_macro_body(Statement& macro, std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    read_body(macro, {end});
    in_loop_ = was_in_loop;
  }

  Expression filters(Expression subject) {
    while (accept("|")) subject = filtered(std::move(subject));
    return subject;
  }

  Expression target() {
    Expression read = tuple_of(&StatementParser::postfixed);
    if (!assignable(read)) reject("that cannot be assigned to");
    return read;
  }

  static bool assignable(const Expression& target) {
    using enum Expression::Kind;
    if (target.kind == Tuple) return std::ranges::all_of(target.operands, assignable);
    return (target.kind == Attribute ? target.operands[0] : target).kind == Variable;
  }

  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail<TemplateError>("it is longer than {} bytes", kMaxSourceBytes);
  }
  return StatementParser(lex(source)).block({});
}

}  // namespace lanner::jinja
