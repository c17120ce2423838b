// Reads packed weights, in any format: seven constants describe it. packing.cpp writes them. A
// shader calls share_grid before it decodes any.
//
// A matrix is bands of 16 rows, and a band is chunks of 32 columns, so that threads on neighbouring
// rows read neighbouring bytes. A chunk holds planes, each with an entry for each of the 16 rows:
//   16 bytes   kBits / 4 such planes: 32 codes' low nibbles, 16 whole bytes, or floats
//    8 bytes   two more bits of each code, if kBits has a 2
//    4 bytes   one more, if kBits is odd
//   0 to 4     the scales
// Where several chunks share a scale they are a block. The band starts with each block's planes:
// its scales, and a byte for its zero if that is stored.

#include "product_interface.h"

layout(constant_id = 3) const uint kBits = 4;
layout(constant_id = 4) const uint kCodes = kLinearCodes;
layout(constant_id = 5) const uint kZero = 0;  // the byte that stands for 0, or kStoredZero
layout(constant_id = 6) const uint kScales = kF16Scale;
layout(constant_id = 7) const uint kScaleBytes = 2;
layout(constant_id = 8) const uint kBlocks = kNoBlocks;
layout(constant_id = 9) const uint kBlockChunks = 8;

const bool kQuantized = kBits <= 8;
const bool kStoresZeros = kZero == kStoredZero;
const bool kHasOffsets = kZero != 0 || kScales == kF16ScaleAndMinimum || kBlocks == kF16AndOffset;
const bool kScalesByHalves = kScales == kTwoScales || kScales == kTwoScalesAndOffsets ||
                             kScales == kTwoE4m3 || kCodes == kIq1mCodes || kCodes == kIq2xsCodes ||
                             kCodes == kIq2sCodes;
const bool kSignedBytes =
    kBits == 8 || kCodes == kMxfp4Codes || kCodes == kNonLinearCodes || kCodes >= kIq2xxsCodes;
const uint kChunkBytes = kBandRows * (4 * kBits + kScaleBytes);
const uint kBlockScaleBytes = kBlocks == kF16AndSpares ? 8 : kBlocks >= kF32Block ? 4 : 2;
const uint kBlockBytes =
    kBlocks == kNoBlocks ? 0 : kBandRows * (kBlockScaleBytes + (kStoresZeros ? 1 : 0));

struct WeightRow {
  Address blocks, chunks;
  uint row;  // in its band
};

WeightRow weight_row(Address matrix, uint chunks, uint row) {
  const uint header = ceil_div(chunks, kBlockChunks) * kBlockBytes;
  const Address band = matrix + Address(row / kBandRows) * (header + chunks * kChunkBytes);
  return WeightRow(band, band + header, row % kBandRows);
}

// One row's part of a chunk, as loaded. Nothing looks at it until it is needed, so that loads can
// be issued far ahead.
struct Chunk {
  uvec4 quads[8];
  uvec2 twos, block;
  uint ones, scales, zeros;
  uint row, place;  // in its band, and in its block
};

void load_chunk(WeightRow from, uint index, inout Chunk chunk) {
  const Address start = from.chunks + index * kChunkBytes;
  UNROLLED for (uint i = 0; i < kBits / 4; ++i) {
    chunk.quads[i] = Quads(start + 16 * from.row).at[i * kBandRows];
  }
  if ((kBits & 2) != 0) chunk.twos = WordPairs(start + kBandRows * 4 * (kBits & ~3u)).at[from.row];
  if ((kBits & 1) != 0) chunk.ones = Words(start + kBandRows * 4 * (kBits - 1)).at[from.row];
  if (kScaleBytes != 0)
    chunk.scales = Words(start + kBandRows * 4 * kBits).at[from.row * kScaleBytes / 4];
  const Address block = from.blocks + index / kBlockChunks * kBlockBytes;
  if (kBlocks == kF16AndSpares) {
    chunk.block = WordPairs(block).at[from.row];
  } else if (kBlocks != kNoBlocks) {
    chunk.block.x = Words(block).at[from.row * kBlockScaleBytes / 4];
  }
  if (kStoresZeros) chunk.zeros = Words(block + kBandRows * kBlockScaleBytes).at[from.row / 4];
  chunk.row = from.row;
  chunk.place = index % kBlockChunks;
}

// Loads are whole words, so a narrower entry comes with its neighbours. This puts it lowest.
uint own_entry(Chunk chunk, uint word, uint bytes) { return word >> (chunk.row * bytes % 4 * 8); }
uint last_plane(Chunk chunk) { return own_entry(chunk, chunk.scales, kScaleBytes); }

uint spare_bits(Chunk chunk) {
  return chunk.block.y >> 4 * chunk.place & 15 | (chunk.block.x >> 16 + 2 * chunk.place & 3) << 4;
}

uvec2 split_nibbles(uint word) { return uvec2(word, word >> 4) & 0x0f0f0f0fu; }

#include "grids.glsl"

// A weight is scale * (byte - zero) - offset, with x for the chunk's first half and y for its
// second.
struct Scales {
  vec2 scale, offset;
  float zero;
};

// Two E4M3 numbers in the low bytes of a word's halves, as f16s that are 256 times smaller.
uint widen_e4m3(uint bytes) { return bytes << 7 & 0x3f803f80u | bytes << 8 & 0x80008000u; }

Scales chunk_scales(Chunk chunk) {
  const uint bits = last_plane(chunk);
  Scales own = Scales(vec2(1), vec2(0), float(kZero));
  if (kUsesGrid) {
    own.scale = grid_scales(chunk);
  } else if (kCodes == kE4m3Codes) {
    own.scale = vec2(256);
  } else if (kScales == kF16Scale || kScales == kF16ScaleAndMinimum) {
    own.scale = unpackHalf2x16(bits).xx;
    if (kScales == kF16ScaleAndMinimum) own.offset = -unpackHalf2x16(bits).yy;
  } else if (kScales == kExponent) {
    own.scale = vec2(uintBitsToFloat((bits & 255) << 23) / 2);
  } else if (kScales == kTwoE4m3) {
    own.scale = 128 * unpackHalf2x16((bits & 255) << 7 | (bits & 0xff00) << 15);
  } else if (kScales == kOneScale) {
    own.scale = vec2(signed_bytes(bits).xx);
  } else if (kScales == kTwoScales) {
    own.scale = vec2(signed_bytes(bits).xy);
  } else if (kScales == kScaleAndOffset) {
    own.scale = vec2(float(bits & 255));
    own.offset = vec2(float(bits >> 8 & 255));
  } else if (kScales == kTwoScalesAndOffsets) {
    own.scale = vec2(uvec2(bits, bits >> 8) & 15);
    own.offset = vec2(uvec2(bits >> 4, bits >> 12) & 15);
  }
  return own;
}

Scales scales_of(Chunk chunk) {
  precise Scales scales = chunk_scales(chunk);
  if (kBlocks == kNoBlocks) return scales;
  const uint bits = own_entry(chunk, chunk.block.x, kBlockScaleBytes);
  scales.scale *= kBlocks == kF32Block    ? uintBitsToFloat(bits)
                  : kBlocks == kBf16Block ? uintBitsToFloat(bits << 16)
                                          : unpackHalf2x16(bits).x;
  if (kBlocks == kF16AndOffset) scales.offset *= unpackHalf2x16(bits).y;
  if (kStoresZeros) {
    scales.zero = float(int(own_entry(chunk, chunk.zeros, 1) & 255) - (kSignedBytes ? 128 : 0));
  }
  return scales;
}

// Eight codes at once. Magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8, 12; packing removes -0.
uvec2 mxfp4_bytes(uint word) {
  const uint ones = 0x11111111u, low = word & 7 * ones, negative = word >> 3 & ones;
  const uint magnitude = low + (low & (word >> 2 & ones) * 3) + ((low + ones & 8 * ones) >> 2);
  return split_nibbles((magnitude ^ negative * 15) + negative) + split_nibbles(negative) * 0xf0;
}

uint non_linear_bytes(uint codes) {
  const uvec4 code = uvec4(codes) >> uvec4(0, 8, 16, 24) & 15;
  const bvec4 odd = notEqual(code & 4, uvec4(0));
  const uvec4 word =
      mix(mix(uvec4(0xbfad9881u), uvec4(0xf6eaddcfu), odd),
          mix(uvec4(0x26190d01u), uvec4(0x71594535u), odd), greaterThan(code, uvec4(7)));
  return pack_bytes(ivec4(word >> (code & 3) * 8));
}

// The trits of columns 2 * pair and the next, in the high bytes of a word's halves. Each of the
// chunk's six bytes is a fraction of 256 with five digits in base 3. The last two trits are spares.
uint trit_pair(Chunk chunk, uint pair) {
  if (pair == 15) return (spare_bits(chunk) & 15) * 0x00400100u & 0x03000300u;
  const uint last = last_plane(chunk), power = uint(0x511b090301ul >> pair % 5 * 8) & 255;
  const uint bytes = pair < 10 ? chunk.ones >> pair / 5 * 8 : last & 255 | last >> 8 << 16;
  return ((bytes & 0x00ff00ffu) * power & 0x00ff00ffu) * 3 & 0x03000300u;
}

// Piece i of a quantized chunk, a byte for each weight. A word has its columns in the order
// 0, 2, 1, 3, so that masking it gives two neighbours.
uvec2 bytes_of(Chunk chunk, uint i) {
  if (kUsesGrid) return grid_bytes(chunk, i);
  if (kBits == 8) return i % 2 == 0 ? chunk.quads[i / 2].xy : chunk.quads[i / 2].zw;
  if (kCodes == kMxfp4Codes) return mxfp4_bytes(chunk.quads[0][i]);
  if (kCodes == kTritCodes) {
    return uvec2(trit_pair(chunk, 4 * i) >> 8 | trit_pair(chunk, 4 * i + 1),
                 trit_pair(chunk, 4 * i + 2) >> 8 | trit_pair(chunk, 4 * i + 3));
  }
  uvec2 bytes = kBits >= 4 ? split_nibbles(chunk.quads[0][i]) : uvec2(0);
  if (kCodes == kNonLinearCodes) return uvec2(non_linear_bytes(bytes.x), non_linear_bytes(bytes.y));
  if ((kBits & 2) != 0) {
    bytes |= (uvec2(chunk.twos[i / 2]) >> uvec2(0, 2) + i % 2 * 4 & 0x03030303u) << (kBits & 4);
  }
  // A lone bit is doubled, so that with a zero of 1 it stands for -1 or 1.
  if ((kBits & 1) != 0)
    bytes |= (uvec2(chunk.ones) >> uvec2(0, 1) + 2 * i & 0x01010101u) << max(kBits - 1, 1);
  return bytes;
}

uvec4 e4m3_pairs(uvec2 bytes) {
  return uvec4(widen_e4m3(bytes.x), widen_e4m3(bytes.x >> 8), widen_e4m3(bytes.y),
               widen_e4m3(bytes.y >> 8));
}

// Before its scales.
Piece values_of(Chunk chunk, uint i) {
  if (kCodes == kF16Codes) return from_f16(chunk.quads[i]);
  if (kCodes == kBf16Codes) return from_bf16(chunk.quads[i]);
  if (kCodes == kF32Codes) {
    return Piece(uintBitsToFloat(chunk.quads[2 * i]), uintBitsToFloat(chunk.quads[2 * i + 1]));
  }
  const uvec2 bytes = bytes_of(chunk, i);
  if (kCodes == kE4m3Codes) return from_f16(e4m3_pairs(bytes));
  return Piece(signed_bytes(bytes.x).xzyw, signed_bytes(bytes.y).xzyw);
}

Piece floats_of(Chunk chunk, Scales scales, uint i) {
  const Piece values = values_of(chunk, i);
  if (!kQuantized) return values;
  return add_scaled(kZeros - scales.offset[i / 2], values - scales.zero, scales.scale[i / 2]);
}

uvec4 f16_of(Chunk chunk, Scales scales, uint i) {
  if (kCodes == kF16Codes) return chunk.quads[i];
#ifdef F16_ARITHMETIC
  if (kQuantized) {
    // A byte under the bits of 1024 is the f16 of 1024 + byte, with no conversion. So is a high
    // nibble under those of 64, which saves shifting it.
    const bool nibbles = kBits == 4 && kCodes == kLinearCodes;
    const uvec2 bytes =
        nibbles ? uvec2(chunk.quads[0][i]) : bytes_of(chunk, i) ^ (kSignedBytes ? 0x80808080u : 0);
    // By components: lavapipe errs when a specialization constant chooses between constant vectors.
    const uvec2 masks =
        uvec2(nibbles ? 0x000f000fu : 0x00ff00ffu, nibbles ? 0x00f000f0u : 0x00ff00ffu);
    const uvec2 bases = uvec2(0x64006400u, nibbles ? 0x54005400u : 0x64006400u);
    uvec4 pairs = bytes.xxyy >> uvec4(0, 8, 0, 8) & masks.xxyy | bases.xxyy;
    if (kCodes == kE4m3Codes) pairs = e4m3_pairs(bytes_of(chunk, i));
    const f16vec2 scale = f16vec2(scales.scale[i / 2]), offset = f16vec2(-scales.offset[i / 2]);
    UNROLLED for (uint j = 0; j < 4; ++j) {
      const uint base = (nibbles && j >= 2 ? 64 : 1024) + (kSignedBytes ? 128 : 0);
      precise f16vec2 values = unpackFloat2x16(pairs[j]);
      if (kCodes != kE4m3Codes) values -= f16vec2(float(base) + scales.zero);
      pairs[j] = packFloat2x16(fma(values, scale, offset));
    }
    return pairs;
  }
#endif
  return to_f16(floats_of(chunk, scales, i));
}
