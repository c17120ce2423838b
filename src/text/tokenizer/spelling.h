#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lanner {

// How a vocabulary writes bytes.
enum class Spelling : uint8_t {
  kByteLevel,      // each byte is one printable character: a space is "Ġ"
  kSentencePiece,  // plain text, but a space is "▁" and a lone byte is "<0x0A>"
  kWordPiece,      // plain text that follows a space, unless it starts with "##"
};

inline constexpr std::string_view kMetaspace = "\u2581";
inline constexpr std::string_view kContinuation = "##";

void append_spelled(Spelling spelling, std::string_view bytes, std::string& out);
void append_unspelled(Spelling spelling, std::string_view piece, std::string& out);

// The piece, such as "<0x0A>", that stands for a lone byte.
std::string byte_piece(uint8_t byte);

void append_replaced(std::string_view text, std::string_view from, std::string_view to,
                     std::string& out);

}  // namespace lanner
