// Attention to a latent, or to chosen blocks. The latent's queries or the list of blocks come in
// the place of the mask.

layout(constant_id = 10) const bool kIsLatent = false;
layout(constant_id = 11) const uint kBlocks = 0;
layout(constant_id = 12) const uint kBlockTokens = 1;

const uint kScoredPieces = kKeyPieces + (kIsLatent ? kValuePieces : 0);

// Piece i of what a head scores a token by.
Piece query_piece(uint row, uint head, uint i) {
  if (kIsLatent && i >= kKeyPieces) {
    const Address first = row_at(p.mask, row, p.mask_stride) + 4 * head * kValueSize;
    return load_piece(first, 8 * (i - kKeyPieces), kValueSize);
  }
  return load_piece(row_at(p.queries, row, p.query_stride) + 4 * head * kKeySize, 8 * i, kKeySize);
}

uint chosen_block(uint row, uint index) {
  return uint(Floats(row_at(p.mask, row, p.mask_stride)).at[index]);
}
