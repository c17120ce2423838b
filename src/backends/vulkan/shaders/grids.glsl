// The part of weights.glsl for the IQ formats, whose codes index a grid in shared memory. A chunk
// has the low bytes of its indices first: four, or for IQ3 eight. Its 32 signs follow, in the order
// of a plane of ones. The rest is packed as tightly as in the file:
//
//             in the signs' parities   in the last plane
//   IQ1_S     (no signs)               3 high bits of each index, 3 of scale, the delta's sign
//   IQ1_M     (no signs)               for each index, 3 high bits and a delta's sign; the two
//                                      scales are the block's spare bits
//   IQ2_XXS   the scale
//   IQ2_XS    each index's high bit    two scales
//   IQ2_S                              two scales; 2 high bits of each index
//   IQ3_XXS   the scale
//   IQ3_S                              the scale; each index's high bit
//
// Where a format gives each piece an even number of minus signs, one more bit hides in the piece's
// first sign: it is set if the number comes out odd.

const bool kUsesGrid = kCodes >= kIq1sCodes;
const bool kHidesBits = kCodes == kIq2xxsCodes || kCodes == kIq2xsCodes || kCodes == kIq3xxsCodes;
// An entry is a word of nibbles for IQ1, two words of bytes for IQ2, and one for IQ3.
const uint kGridWords = !kUsesGrid                                       ? 1
                        : kCodes == kIq3xxsCodes                         ? 256
                        : kCodes == kIq2xxsCodes || kCodes == kIq3sCodes ? 512
                        : kCodes == kIq2xsCodes                          ? 1024
                                                                         : 2048;
shared uint grid[kGridWords];

// Every thread of the workgroup must call it.
void share_grid(Address source) {
  if (!kUsesGrid) return;
  for (uint i = THREAD; i < kGridWords / 4; i += kThreads) {
    const uvec4 words = Quads(source).at[i];
    UNROLLED for (uint j = 0; j < 4; ++j) grid[(4 * i + j) % kGridWords] = words[j];
  }
  barrier();
}

uint stored_signs(Chunk chunk) { return kBits == 3 ? chunk.ones : chunk.twos.y; }

// Piece i's is bit 2 * i.
uint hidden_bits(Chunk chunk) {
  uint folded = stored_signs(chunk);
  folded ^= folded >> 16;
  folded ^= folded >> 8;
  return (folded ^ folded >> 1) & 0x55;
}

vec2 grid_scales(Chunk chunk) {
  const uint last = last_plane(chunk);
  uvec2 steps = uvec2(last, kScalesByHalves ? last >> 4 : last) & 15;
  if (kCodes == kIq1sCodes) steps = uvec2(last >> 12 & 7);
  if (kCodes == kIq1mCodes) steps = uvec2(spare_bits(chunk) & 7, spare_bits(chunk) >> 3);
  if (kScaleBytes == 0) {
    const uint pairs = (hidden_bits(chunk) | hidden_bits(chunk) >> 1) & 0x33;
    steps = uvec2((pairs | pairs >> 2) & 15);
  }
  return vec2(2 * steps + 1) * (kCodes == kIq3sCodes ? 1 : kCodes == kIq3xxsCodes ? 0.25 : 0.125);
}

uvec2 grid_bytes(Chunk chunk, uint i) {
  const uint last = last_plane(chunk);
  if (kBits == 1) {
    // Nibbles hold 1 more than the entry. The byte is 9 more than 8 times the entry plus the delta.
    const uint high = last >> (kCodes == kIq1sCodes ? 3 : 4) * i;
    const uint lowered = (kCodes == kIq1sCodes ? last >> 15 : high >> 3) & 1;
    const uint entry = grid[chunk.ones >> 8 * i & 255 | (high & 7) << 8];
    return uvec2(entry << 3, entry >> 1) & 0x18181818u | (lowered ^ 1) * 0x02020202u;
  }
  uvec2 places;
  if (kBits == 2) {
    uint index = chunk.twos.x >> 8 * i & 255;
    if (kCodes == kIq2xsCodes) index |= hidden_bits(chunk) << 8 - 2 * i & 0x100;
    if (kCodes == kIq2sCodes) index |= last >> 2 * i & 0x300;
    places = 2 * index + uvec2(0, 1);
  } else {
    places = uvec2(chunk.twos[i / 2]) >> uvec2(0, 8) + i % 2 * 16 & 255;
    if (kCodes == kIq3sCodes) places |= uvec2(last) >> uvec2(0, 1) + 2 * i & 0x100;
  }
  const uint signs = stored_signs(chunk) ^ (kHidesBits ? hidden_bits(chunk) : 0);
  const uvec2 negative = uvec2(signs) >> uvec2(0, 1) + 2 * i & 0x01010101u;
  // No magnitude is 0, so nothing carries into the next byte.
  return (uvec2(grid[places.x], grid[places.y]) ^ negative * 255) + negative;
}
