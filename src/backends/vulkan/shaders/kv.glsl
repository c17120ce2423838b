// The paged cache. A layer's part of a page is, for each head, its tokens' keys and then their
// values. Each is padded with zeros to whole pieces; in 8 bits, a float32 scale follows it.

layout(constant_id = 3) const uint kKvType = kKvF16;
layout(constant_id = 4) const uint kKeySize = 64;
layout(constant_id = 5) const uint kValueSize = 64;

const uint kKeyPieces = (kKeySize + 7) / 8, kValuePieces = (kValueSize + 7) / 8;
const uint kPieceBytes = kKvType == kKvF32 ? 32 : kKvType == kKvQ8 ? 8 : 16;
const uint kKeyBytes = (kKeyPieces + (kKvType == kKvQ8 ? 1 : 0)) * kPieceBytes;
const uint kValueBytes = (kValuePieces + (kKvType == kKvQ8 ? 1 : 0)) * kPieceBytes;

// Where a head starts in the page that holds `position`.
Address head_in_page(Address pages, CacheArguments cache, uint head, uint position) {
  const Address page = Addresses(pages).at[position / kPageTokens * cache.groups + cache.group];
  return page + (cache.offset + head * kPageTokens * (kKeyBytes + kValueBytes));
}

Address key_at(Address head, uint position) { return head + position % kPageTokens * kKeyBytes; }

Address value_at(Address head, uint position) {
  return head + (kPageTokens * kKeyBytes + position % kPageTokens * kValueBytes);
}

// Piece i of a key or value that has `pieces`.
Piece load_cached(Address vector, uint i, uint pieces) {
  if (kKvType == kKvF16) return from_f16(Quads(vector).at[i]);
  if (kKvType == kKvBf16) return from_bf16(Quads(vector).at[i]);
  if (kKvType == kKvF32) return Piece(Vectors(vector).at[2 * i], Vectors(vector).at[2 * i + 1]);
  const uvec2 bytes = WordPairs(vector).at[i];
  return Piece(signed_bytes(bytes.x), signed_bytes(bytes.y)) * Floats(vector).at[2 * pieces];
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
  } else {
    x *= 127 / max(largest, 1e-30);
    WordPairs(vector).at[i] =
        uvec2(pack_bytes(ivec4(roundEven(x[0]))), pack_bytes(ivec4(roundEven(x[1]))));
    if (i == 0) Floats(vector).at[2 * pieces] = largest / 127;
  }
}
