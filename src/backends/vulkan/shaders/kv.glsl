// The paged cache. A layer's part of a page is, for each head, its tokens' keys and then their
// values. Each is padded with zeros to whole pieces; in 8 bits, a float32 scale follows it.

layout(constant_id = 3) const uint kKvType = kKvF16;
layout(constant_id = 4) const uint kKeySize = 64;
layout(constant_id = 5) const uint kValueSize = 64;

const bool kKvIsBytes = kKvType >= kKvQ8;
const uint kKeyPieces = (kKeySize + 7) / 8, kValuePieces = (kValueSize + 7) / 8;
const uint kPieceBytes = kKvType == kKvF32 ? 32 : kKvIsBytes ? 8 : 16;
const uint kKeyBytes = (kKeyPieces + (kKvIsBytes ? 1 : 0)) * kPieceBytes;
const uint kValueBytes = (kValuePieces + (kKvIsBytes ? 1 : 0)) * kPieceBytes;

// Where a head starts in the page that holds `position`.
Address head_in_page(Address pages, CacheArguments cache, uint head, uint position) {
  const Address page = Addresses(pages).at[position / kPageTokens * cache.groups + cache.group];
  return page + (cache.offset + head * kPageTokens * (kKeyBytes + kValueBytes));
}

Address key_at(Address head, uint position) { return head + position % kPageTokens * kKeyBytes; }

Address value_at(Address head, uint position) {
  return head + (kPageTokens * kKeyBytes + position % kPageTokens * kValueBytes);
}

vec4 from_e4m3(uint four) {
  const uvec4 bytes = uvec4(four) >> uvec4(0, 8, 16, 24), magnitude = bytes & 127;
  const vec4 value = mix(uintBitsToFloat((magnitude << 20) + (120u << 23)), vec4(magnitude) / 512,
                         lessThan(magnitude, uvec4(8)));
  return uintBitsToFloat(floatBitsToUint(value) | (bytes & 128) << 24);
}

// Rounds to nearest even. No magnitude is over 448.
uint to_e4m3(vec4 x) {
  const uvec4 bits = floatBitsToUint(abs(x));
  const uvec4 normal = bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1) >> 20;
  const uvec4 magnitude = mix(normal, uvec4(roundEven(abs(x) * 512)), lessThan(bits, uvec4(121u << 23)));
  return pack_bytes(ivec4(magnitude | floatBitsToUint(x) >> 24 & 128));
}

// Piece i of a key or value that has `pieces`.
Piece load_cached(Address vector, uint i, uint pieces) {
  if (kKvType == kKvF16) return from_f16(Quads(vector).at[i]);
  if (kKvType == kKvBf16) return from_bf16(Quads(vector).at[i]);
  if (kKvType == kKvF32) return Piece(Vectors(vector).at[2 * i], Vectors(vector).at[2 * i + 1]);
  const uvec2 bytes = WordPairs(vector).at[i];
  const float scale = Floats(vector).at[2 * pieces];
  if (kKvType == kKvFp8) return Piece(from_e4m3(bytes.x), from_e4m3(bytes.y)) * scale;
  return Piece(signed_bytes(bytes.x), signed_bytes(bytes.y)) * scale;
}

// `largest` is the vector's largest magnitude, which only 8 bits need.
void store_cached(Address vector, uint i, uint pieces, Piece x, float largest) {
  if (kKvType == kKvF16) {
    Quads(vector).at[i] = to_f16_saturating(x);
  } else if (kKvType == kKvBf16) {
    uvec4 low = floatBitsToUint(x[0]), high = floatBitsToUint(x[1]);
    low = low + 0x7fff + (low >> 16 & 1) >> 16;
    high = high + 0x7fff + (high >> 16 & 1) >> 16;
    Quads(vector).at[i] = uvec4(low.xz, high.xz) | uvec4(low.yw, high.yw) << 16;
  } else if (kKvType == kKvF32) {
    Vectors(vector).at[2 * i] = x[0];
    Vectors(vector).at[2 * i + 1] = x[1];
  } else if (kKvType == kKvFp8) {  // the scale is fp8_cache_scale's
    const uint scale = (floatBitsToUint(max(largest, 1e-30)) + 0x1fffff & 0x7f800000) - (8u << 23);
    x *= uintBitsToFloat((254u << 23) - scale);
    WordPairs(vector).at[i] = uvec2(to_e4m3(x[0]), to_e4m3(x[1]));
    if (i == 0) Floats(vector).at[2 * pieces] = uintBitsToFloat(scale);
  } else {
    x *= 127 / max(largest, 1e-30);
    WordPairs(vector).at[i] =
        uvec2(pack_bytes(ivec4(roundEven(x[0]))), pack_bytes(ivec4(roundEven(x[1]))));
    if (i == 0) Floats(vector).at[2 * pieces] = largest / 127;
  }
}
