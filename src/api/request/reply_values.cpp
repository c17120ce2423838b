#include "api/request/reply_values.h"

#include <cstdint>
#include <random>

namespace lanner {

std::string new_id(std::string_view prefix) {
  constexpr int kCharacters = 24, kCharactersOfADraw = 4;
  constexpr std::string_view kAlphabet =
      "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  // An id may be all that guards a stored response, so none of it comes from a seeded generator.
  std::random_device entropy;
  std::string id(prefix);
  uint32_t bits = 0;
  for (int i = 0; i < kCharacters; ++i, bits /= kAlphabet.size()) {
    if (i % kCharactersOfADraw == 0) bits = entropy();
    id += kAlphabet[bits % kAlphabet.size()];
  }
  return id;
}

float finite_logprob(float logprob) {
  constexpr float kLowest = -9999;
  return logprob > kLowest ? logprob : kLowest;
}

}  // namespace lanner
