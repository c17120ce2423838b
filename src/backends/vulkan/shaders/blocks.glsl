// Attention to chosen blocks, whose list comes in the place of the mask.

layout(constant_id = 11) const uint kBlocks = 0;
layout(constant_id = 12) const uint kBlockTokens = 1;

uint chosen_block(uint row, uint index) {
  return uint(Floats(row_at(p.mask, row, p.mask_stride)).at[index]);
}
