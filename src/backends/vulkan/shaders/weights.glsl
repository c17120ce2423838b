// Reads packed weights, in any format: four constants describe it. packing.cpp writes them.
//
// A matrix is bands of 16 rows, and a band is chunks of 32 columns, so that threads on neighbouring
// rows read neighbouring bytes. A chunk holds planes, each with an entry for each of the 16 rows:
//   16 bytes   kBits / 4 such planes: 32 codes' low nibbles, 16 whole bytes, or floats
//    8 bytes   two more bits of each code, if kBits has a 2
//    4 bytes   one more, if kBits is odd
//   1 to 4     the scales
// With two levels of scales, the band starts with those of its blocks: [block][row] pairs of f16.

layout(constant_id = 3) const uint kBits = 4;
layout(constant_id = 4) const uint kCodes = kLinearCodes;
layout(constant_id = 5) const uint kZero = 0;  // the linear code that stands for 0
layout(constant_id = 6) const uint kScales = kF16Scale;

const bool kQuantized = kBits <= 8;
const bool kTwoLevels = kScales >= kScaleAndOffset;
const bool kScalesByHalves = kScales >= kTwoScales;
const bool kSignedBytes = kBits == 8 || kCodes != kLinearCodes;
const uint kScaleBytes =
    kScales == kNoScales ? 0 : kScales == kExponent ? 1 : kScales == kF16ScaleAndMinimum ? 4 : 2;
const uint kChunkBytes = kBandRows * (4 * kBits + kScaleBytes);

struct WeightRow {
  Address blocks, chunks;
  uint row;  // in its band
};

WeightRow weight_row(Address matrix, uint chunks, uint row) {
  const uint header = kTwoLevels ? chunks / 8 * kBandRows * 4 : 0;
  const Address band = matrix + Address(row / kBandRows) * (header + chunks * kChunkBytes);
  return WeightRow(band, band + header, row % kBandRows);
}

// One row's part of a chunk, as loaded. Nothing looks at it until it is needed, so that loads can
// be issued far ahead.
struct Chunk {
  uvec4 quads[8];
  uvec2 twos;
  uint ones, scales, block_scales;
};

void load_chunk(WeightRow from, uint index, inout Chunk chunk) {
  const Address start = from.chunks + index * kChunkBytes;
  UNROLLED for (uint i = 0; i < kBits / 4; ++i) {
    chunk.quads[i] = Quads(start + 16 * from.row).at[i * kBandRows];
  }
  if ((kBits & 2) != 0) chunk.twos = WordPairs(start + kBandRows * 4 * (kBits & ~3u)).at[from.row];
  if ((kBits & 1) != 0) chunk.ones = Words(start + kBandRows * 4 * (kBits - 1)).at[from.row];
  if (kQuantized)
    chunk.scales = Words(start + kBandRows * 4 * kBits).at[from.row * kScaleBytes / 4];
  if (kTwoLevels) chunk.block_scales = Words(from.blocks).at[index / 8 * kBandRows + from.row];
}

// A weight is scale * (byte - kZero) - offset, with x for the chunk's first half and y for its
// second.
struct Scales {
  vec2 scale, offset;
};

Scales scales_of(Chunk chunk, WeightRow from) {
  const uint bits = chunk.scales >> (from.row * kScaleBytes % 4 * 8);
  if (kScales == kExponent) {
    return Scales(vec2(uintBitsToFloat((bits & 255) << 23) / 2), vec2(0));
  }
  if (!kTwoLevels) {
    const vec2 pair = unpackHalf2x16(bits);
    return Scales(pair.xx, kScales == kF16Scale ? vec2(0) : -pair.yy);
  }
  const vec2 block = unpackHalf2x16(chunk.block_scales);
  if (kScales == kTwoScales) return Scales(block.x * vec2(signed_bytes(bits).xy), vec2(0));
  if (kScales == kScaleAndOffset) {
    return Scales(vec2(block.x * float(bits & 255)), vec2(block.y * float(bits >> 8 & 255)));
  }
  const vec4 nibbles = vec4(uvec4(bits) >> uvec4(0, 8, 4, 12) & 15);
  return Scales(block.x * nibbles.xy, block.y * nibbles.zw);
}

uvec2 split_nibbles(uint word) { return uvec2(word, word >> 4) & 0x0f0f0f0fu; }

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

// Piece i of a quantized chunk, a byte for each weight. A word has its columns in the order
// 0, 2, 1, 3, so that masking it gives two neighbours.
uvec2 bytes_of(Chunk chunk, uint i) {
  if (kBits == 8) return i % 2 == 0 ? chunk.quads[i / 2].xy : chunk.quads[i / 2].zw;
  if (kCodes == kMxfp4Codes) return mxfp4_bytes(chunk.quads[0][i]);
  uvec2 bytes = kBits >= 4 ? split_nibbles(chunk.quads[0][i]) : uvec2(0);
  if (kCodes == kNonLinearCodes) return uvec2(non_linear_bytes(bytes.x), non_linear_bytes(bytes.y));
  if ((kBits & 2) != 0) {
    bytes |= (uvec2(chunk.twos[i / 2]) >> uvec2(0, 2) + i % 2 * 4 & 0x03030303u) << (kBits & 4);
  }
  if ((kBits & 1) != 0)
    bytes |= (uvec2(chunk.ones) >> uvec2(0, 1) + 2 * i & 0x01010101u) << kBits - 1;
  return bytes;
}

Piece floats_of(Chunk chunk, Scales scales, uint i) {
  if (kCodes == kF16Codes) return from_f16(chunk.quads[i]);
  if (kCodes == kBf16Codes) return from_bf16(chunk.quads[i]);
  if (kCodes == kF32Codes) {
    return Piece(uintBitsToFloat(chunk.quads[2 * i]), uintBitsToFloat(chunk.quads[2 * i + 1]));
  }
  const uvec2 bytes = bytes_of(chunk, i);
  const Piece values = Piece(signed_bytes(bytes.x).xzyw, signed_bytes(bytes.y).xzyw);
  return add_scaled(kZeros - scales.offset[i / 2], values - float(kZero), scales.scale[i / 2]);
}

uvec4 f16_of(Chunk chunk, Scales scales, uint i) {
  if (kCodes == kF16Codes) return chunk.quads[i];
#ifdef COOPERATIVE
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
    const f16vec2 scale = f16vec2(scales.scale[i / 2]), offset = f16vec2(-scales.offset[i / 2]);
    UNROLLED for (uint j = 0; j < 4; ++j) {
      const uint zero = (nibbles && j >= 2 ? 64 : 1024) + (kSignedBytes ? 128 : kZero);
      precise const f16vec2 values = unpackFloat2x16(pairs[j]) - f16vec2(float(zero));
      pairs[j] = packFloat2x16(fma(values, scale, offset));
    }
    return pairs;
  }
#endif
  return to_f16(floats_of(chunk, scales, i));
}
