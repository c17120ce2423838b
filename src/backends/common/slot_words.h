#pragma once

#include <cstdint>

#include "base/portable.h"
#include "program/step.h"

// What a device remembers of each slot, so that a step can follow one whose results the host has
// not seen.

namespace lanner {

// A slot's words are its last sample, how many guesses it last accepted, and its guesses.
inline constexpr int kLastSampledWord = 0, kAcceptedWord = 1;
inline constexpr int kSlotWords = kMaxGuesses - kFirstGuess - 1;

// For kLastSampled, or a guessed_token().
LANNER_PORTABLE int slot_word(Token placeholder) { return -1 - placeholder; }

// `words` are those of all slots.
LANNER_PORTABLE Token known_token(const int32_t* words, int slot, Token token) {
  return token >= 0 ? token : words[slot * kSlotWords + slot_word(token)];
}

// What a GPU needs to move a row of a step that has rounds.
struct MovingRow {
  uint64_t places;  // the address of its RowPlaces after each distance, or 0 if nothing is kept
  int32_t is_unsettled, padding;
};

}  // namespace lanner
