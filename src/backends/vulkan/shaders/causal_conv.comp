#version 460
// CausalConv: a thread for each column of a row. The state is the input's last rows, oldest first.
// A sequence's first workgroup takes every row that reads the state, and then the last row's save,
// which may overwrite it.

#include "common.glsl"
#include "activation.glsl"

layout(constant_id = 3) const int kTaps = 4;
layout(push_constant) uniform Arguments { ConvArguments p; };
POINTER(RecurrentRows, RecurrentRow, 8);

RecurrentRow own;
uint column;

// Rows count from the sequence's first in this step.
float input_at(int row) {
  if (row >= 0) return Floats(row_at(p.source, own.first_row + row, p.source_stride)).at[column];
  if (own.from == 0) return 0;
  return Floats(row_at(own.from + p.offset, row + kTaps - 1, p.width)).at[column];
}

void save(int row) {
  const Address slot = RecurrentRows(p.rows).at[own.first_row + row].save;
  if (slot == 0) return;
  UNROLLED for (int t = 0; t < kTaps - 1; ++t) {
    Floats(row_at(slot + p.offset, t, p.width)).at[column] = input_at(row - (kTaps - 2) + t);
  }
}

void main() {
  own = RecurrentRows(p.rows).at[gl_WorkGroupID.x];
  column = gl_WorkGroupID.y * kThreads + THREAD;
  const int first = int(gl_WorkGroupID.x - own.first_row), last = int(own.rows) - 1;
  if (column >= p.width || (first > 0 && first < kTaps - 1)) return;
  ROLLED for (int row = first; row <= max(first, min(kTaps - 2, last)); ++row) {
    precise float sum = p.bias != 0 ? Floats(p.bias).at[column] : 0;
    UNROLLED for (int t = 0; t < kTaps; ++t) {
      sum = fma(Floats(p.taps).at[t * p.width + column], input_at(row - (kTaps - 1) + t), sum);
    }
    Floats(row_at(p.result, own.first_row + row, p.width)).at[column] =
        p.silu != 0 ? times_sigmoid(vec4(sum), vec4(sum)).x : sum;
    if (row != last) save(row);
  }
  if (first == 0) save(last);
}
