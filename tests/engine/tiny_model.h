#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace lanner {

// A random model with one windowed layer and one full one, in a temporary folder. Its tokens are
// the 256 bytes and then these.
enum TinyToken : Token { kEn = 256, kIng, kImStart, kImEnd, kOtherEos, kTinyVocabulary };
inline constexpr int kTinyWindow = 32, kTinyContext = 1024;

const std::string& tiny_model_folder();

// Messages by turns, the first being the user's.
std::shared_ptr<Json> chat_of(const std::vector<std::string>& messages);
std::shared_ptr<Json> chat_from(std::string_view json);

std::vector<Token> bytes_of(std::string_view text);
std::vector<Token> random_tokens(int count, int seed);

}  // namespace lanner
