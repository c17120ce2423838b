#include "text/tokenizer/spelling.h"

#include <array>
#include <charconv>

#include "base/error.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

// GPT-2's alphabet: printable Latin-1 stands for itself, and the other 68 bytes follow U+00FF.
struct ByteAlphabet {
  std::array<char16_t, 256> code_of{};
  std::array<int16_t, 256 + 68> byte_of{};

  constexpr ByteAlphabet() {
    byte_of.fill(-1);
    char16_t spare = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      code_of[byte] = printable ? byte : spare++;
      byte_of[code_of[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

// A piece with a character outside the alphabet is plain text.
void append_byte_level(std::string_view piece, std::string& out) {
  const size_t start = out.size();
  for (std::string_view rest = piece; !rest.empty();) {
    const Utf8Char next = first_char(rest);
    if (next.code >= kAlphabet.byte_of.size() || kAlphabet.byte_of[next.code] < 0) {
      out.replace(start, std::string::npos, piece);
      return;
    }
    out += static_cast<char>(kAlphabet.byte_of[next.code]);
    rest.remove_prefix(next.bytes);
  }
}

void append_sentence_piece(std::string_view piece, std::string& out) {
  uint8_t byte = 0;
  if (piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>') &&
      std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5]) {
    out += static_cast<char>(byte);
  } else {
    append_replaced(piece, kMetaspace, " ", out);
  }
}

}  // namespace

void append_spelled(Spelling spelling, std::string_view bytes, std::string& out) {
  if (spelling == Spelling::kSentencePiece) return append_replaced(bytes, " ", kMetaspace, out);
  if (spelling == Spelling::kWordPiece) {
    bytes.starts_with(' ') ? out.append(bytes.substr(1)) : out.append(kContinuation).append(bytes);
    return;
  }
  for (const char byte : bytes) append_utf8(kAlphabet.code_of[static_cast<uint8_t>(byte)], out);
}

void append_unspelled(Spelling spelling, std::string_view piece, std::string& out) {
  if (spelling == Spelling::kSentencePiece) return append_sentence_piece(piece, out);
  if (spelling == Spelling::kByteLevel) return append_byte_level(piece, out);
  if (piece.starts_with(kContinuation)) {
    out += piece.substr(kContinuation.size());
  } else if (!piece.empty()) {
    out.append(" ").append(piece);
  }
}

std::string byte_piece(uint8_t byte) { return str("<0x{:02X}>", byte); }

void append_replaced(std::string_view text, std::string_view from, std::string_view to,
                     std::string& out) {
  for (size_t at = 0; !from.empty() && (at = text.find(from)) != std::string_view::npos;) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  out += text;
}

}  // namespace lanner
