// What the product shaders share: their arguments, and all that follows the sums.

#include "activation.glsl"
#include "weights.glsl"

layout(push_constant) uniform Arguments { ProductArguments p; };

uint chunk_count() { return ceil_div(p.inputs, kChunkColumns); }
uint padded_outputs() { return ceil_div(p.outputs, kBandRows) * kBandRows; }

// Of a source that stage_rows wrote.
float row_factor(uint row) {
  const uint columns = ceil_div(p.inputs, kStepColumns) * kStepColumns;
  return Floats(row_at(p.source, p.rows, columns / 2)).at[row];
}

WeightRow output_row(uint expert, uint index) {
  return weight_row(p.weights, chunk_count(), expert * padded_outputs() + index);
}

Piece operand_at(uint row, uint first) {
  if (p.operand == 0) return kZeros + 1;
  return load_piece(row_at(p.operand, row, p.operand_stride), first, p.outputs);
}

// Takes the sums of outputs `first` to `first + 7`. Gates and ups alternate in a gated matrix.
void finish(uint row, uint expert, uint first, Piece sums, Piece operand) {
  if (first >= p.outputs) return;
  precise Piece y = sums;
  if (p.bias != 0) {
    Vectors bias = Vectors(row_at(p.bias, expert, padded_outputs()) + 4 * first);
    y += Piece(bias.at[0], bias.at[1]);
  }
  if (p.ending == kPlusOperand) y += operand;
  const bool gated = p.ending == kGated;
  if (gated) {
    operand[0] = vec4(y[0].yw, y[1].yw);
    y[0] = vec4(y[0].xz, y[1].xz);
  }
  const Address result = row_at(p.result, row, p.result_stride);
  ROLLED for (uint i = 0; i < (gated ? 1 : 2); ++i) {
    vec4 four = i == 0 ? y[0] : y[1];
    if (p.activation.kind != kIdentity)
      four = activate(p.activation, four, i == 0 ? operand[0] : operand[1]);
    store_four(result, gated ? first / 2 : first + 4 * i, gated ? p.outputs / 2 : p.outputs, four);
  }
}

void finish(uint row, uint expert, uint first, Piece sums) {
  finish(row, expert, first, sums, operand_at(row, first));
}
