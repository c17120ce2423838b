// As in backends/common/slot_words.h and program/noise.h.

// The index is in range for any token; see last_before.
uint known_token(Address slot_words, int slot, int token) {
  if (token >= 0) return token;
  return Words(row_at(slot_words, slot, kSlotWordCount)).at[clamp(-1 - token, 0, kSlotWordCount - 1)];
}

uint64_t mix_bits(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ul;
  x = (x ^ x >> 27) * 0x94d049bb133111ebul;
  return x ^ x >> 31;
}
