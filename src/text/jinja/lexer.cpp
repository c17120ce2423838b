#include "text/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "text/jinja/text.h"

namespace lanner::jinja {
namespace {

constexpr size_t kMaxWordBytes = 256;  // so that looking up a name counts as one step

bool is_decimal(char c) { return c >= '0' && c <= '9'; }
bool is_name_byte(char c) { return std::isalnum(static_cast<uint8_t>(c)) || c == '_' || c & 0x80; }

std::string with_plain_newlines(std::string_view source) {
  std::string plain;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) plain += source[i] == '\r' ? '\n' : source[i];
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

class Lexer {
  using Kind = Lexeme::Kind;

 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Lexeme> run() {
    while (position_ < source_.size()) {
      size_t tag = source_.find('{', position_);
      while (tag != npos && at(tag + 1) != '{' && at(tag + 1) != '%' && at(tag + 1) != '#') {
        tag = source_.find('{', tag + 1);
      }
      read_data_until(tag);
      if (tag == npos) break;
      if (at(tag + 1) == '#') {
        skip_comment();
      } else if (const size_t close = keyword_tag_close(tag, "raw"); close != npos) {
        read_raw(close);
      } else {
        read_tag(at(tag + 1) == '%');
      }
    }
    emit(Kind::End, "");
    return std::move(lexemes_);
  }

 private:
  static constexpr size_t npos = std::string_view::npos;

  char at(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
  std::string_view rest() const { return source_.substr(position_); }
  bool is_sign(size_t position) const { return at(position) == '-' || at(position) == '+'; }
  size_t after_spaces(size_t position) const {
    return position + stripped(source_.substr(position), Ends::Left).begin;
  }

  int line() {
    for (; counted_ < position_; ++counted_) line_ += at(counted_) == '\n';
    return line_;
  }
  void emit(Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line()});
  }
  [[noreturn]] void reject(std::string_view problem) {
    fail<TemplateError>("line {}: {}", line(), problem);
  }

  // Also moves past the opening of the tag.
  void read_data_until(size_t tag) {
    std::string_view data = source_.substr(position_, tag - position_);
    if (tag != npos && at(tag + 2) == '-') {
      data = data.substr(0, stripped(data, Ends::Right).end);
    } else if (tag != npos && at(tag + 2) != '+' && at(tag + 1) != '{') {
      const size_t last_line = data.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || position_ == 0 || at(position_ - 1) == '\n';
      if (starts_line && stripped(data, Ends::Right).end <= last_line)
        data = data.substr(0, last_line);
    }
    if (!data.empty()) emit(Kind::Data, data);
    position_ = tag == npos ? source_.size() : tag + 2 + is_sign(tag + 2);
  }

  // `close` is where the tag's end begins, at its sign if it has one.
  void leave_tag(size_t close, bool trims_newline) {
    position_ = close + is_sign(close) + 2;
    if (at(close) == '-') {
      position_ = after_spaces(position_);
    } else if (trims_newline && at(close) != '+' && at(position_) == '\n') {
      ++position_;
    }
  }

  void skip_comment() {
    const size_t close = source_.find("#}", position_);
    if (close == npos) reject("a comment is not closed");
    leave_tag(close - (close > position_ && is_sign(close - 1)), true);
  }

  // Where the end of the tag begins, if the tag is {% KEYWORD %}.
  size_t keyword_tag_close(size_t tag, std::string_view keyword) const {
    const size_t word = after_spaces(tag + 2 + is_sign(tag + 2));
    if (at(tag + 1) != '%' || !source_.substr(word).starts_with(keyword)) return npos;
    const size_t close = after_spaces(word + keyword.size());
    return source_.substr(close + is_sign(close)).starts_with("%}") ? close : npos;
  }

  void read_raw(size_t close) {
    leave_tag(close, false);
    for (size_t tag = position_; (tag = source_.find("{%", tag)) != npos; tag += 2) {
      if ((close = keyword_tag_close(tag, "endraw")) == npos) continue;
      read_data_until(tag);
      leave_tag(close, true);
      return;
    }
    reject("a raw block is not closed");
  }

  void read_tag(bool block) {
    emit(block ? Kind::BlockBegin : Kind::PrintBegin, block ? "{%" : "{{");
    const std::string_view end = block ? "%}" : "}}";
    int open_brackets = 0;
    while ((position_ = after_spaces(position_)) < source_.size()) {
      const char c = at(position_);
      if (open_brackets == 0 && rest().substr(is_sign(position_)).starts_with(end)) {
        emit(Kind::TagEnd, end);
        leave_tag(position_, block);
        return;
      }
      if (c == '"' || c == '\'') {
        read_string(c);
      } else if (is_decimal(c)) {
        read_number();
      } else if (is_name_byte(c)) {
        take(Kind::Name, std::ranges::find_if_not(rest(), is_name_byte) - rest().begin());
      } else {
        open_brackets += (c == '(' || c == '[' || c == '{') - (c == ')' || c == ']' || c == '}');
        const bool doubled = (c == '*' || c == '/') && at(position_ + 1) == c;
        const bool relation = std::string_view("=!<>").find(c) != npos && at(position_ + 1) == '=';
        take(Kind::Symbol, doubled || relation ? 2 : 1);
      }
    }
  }

  void take(Kind kind, size_t size) {
    if (size > kMaxWordBytes) reject("a name or a number is too long");
    emit(kind, rest().substr(0, size));
    position_ += size;
  }

  void read_number() {
    const auto after_digits = [&](size_t position) {
      while (is_decimal(at(position)) || at(position) == '_') ++position;
      return position;
    };
    const size_t whole = after_digits(position_);
    size_t end = whole;
    if (at(position_ - 1) != '.') {  // the 0 of `calls.0.1` is an index
      if (at(end) == '.' && is_decimal(at(end + 1))) end = after_digits(end + 1);
      if (const size_t exponent = end + 1 + is_sign(end + 1);
          (at(end) == 'e' || at(end) == 'E') && is_decimal(at(exponent))) {
        end = after_digits(exponent);
      }
    }
    take(end == whole ? Kind::Integer : Kind::Float, end - position_);
    std::erase(lexemes_.back().text, '_');
  }

  void read_string(char quote) {
    std::string text;
    for (++position_; at(position_) != quote;) {
      if (position_ >= source_.size()) reject("a string is not closed");
      const char c = source_[position_++];
      text += c == '\\' ? read_escape() : std::string(1, c);
    }
    ++position_;
    emit(Kind::String, text);
  }

  std::string read_escape() {
    const char c = at(position_);
    if (const size_t index = std::string_view("\\'\"abfnrtv\n").find(c); index != npos) {
      ++position_;
      return std::string(std::string_view("\\'\"\a\b\f\n\r\t\v").substr(index, 1));
    }
    const bool octal = c >= '0' && c <= '7';
    const size_t width = octal ? 3 : c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    if (width == 0) return "\\";
    position_ += !octal;
    const std::string_view digits = rest().substr(0, width);
    uint32_t code = 0;
    const size_t used =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, octal ? 8 : 16).ptr -
        digits.data();
    if ((!octal && used != width) || code > 0x10ffff) reject("a string has a bad escape");
    position_ += used;
    return encode_character(code);
  }

  std::string_view source_;
  size_t position_ = 0, counted_ = 0;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  return Lexer(with_plain_newlines(source)).run();
}

}  // namespace lanner::jinja
