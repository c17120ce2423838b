// Rows of f16 for the products on tiles, each with a factor that gives back its values. The layout
// is [16 columns][row], or for multiply_direct [step][piece of a chunk][row][chunk]. The factors
// follow the last row.

Address staged_piece(Address first, uint rows, uint row, uint i, bool for_direct) {
  if (for_direct) return first + Address(i / 16 * 4 + i % 4) * (64 * rows) + 16 * (4 * row + i / 4 % 4);
  return first + Address(i / 2) * (32 * rows) + 16 * (2 * row + i % 2);
}

void store_factor(Address first, uint rows, uint row, uint padded_width, float factor) {
  Floats(row_at(first, rows, padded_width / 2)).at[row] = factor;
}
