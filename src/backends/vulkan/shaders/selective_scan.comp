#version 460
// SelectiveScan, a row at a time. A workgroup takes kDeltaColumns columns of one head's state
// through a sequence, each in the registers of kDeltaSharers neighbouring threads.

#include "common.glsl"
#include "activation.glsl"

layout(constant_id = 3) const uint kKeySize = 128;
layout(push_constant) uniform Arguments { ScanArguments p; };
POINTER(RecurrentRows, RecurrentRow, 8);

const uint kPieces = (kKeySize + 8 * kDeltaSharers - 1) / (8 * kDeltaSharers);  // of a thread

#define HEAD gl_WorkGroupID.y

// The thread's part of a slot; its vectors lie kThreads apart.
Vectors part_of(Address slot) {
  const uint part = HEAD * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  return Vectors(slot + p.offset + 16 * (part * 2 * kPieces * kThreads + THREAD));
}

void main() {
  const RecurrentRow own = RecurrentRows(p.rows).at[Words(p.first_rows).at[gl_WorkGroupID.z]];
  const uint sharer = THREAD % kDeltaSharers, group_at = 4 * (HEAD / p.group_heads) * kKeySize;
  const uint column = gl_WorkGroupID.x * kDeltaColumns + THREAD / kDeltaSharers;
  const uint at = HEAD * p.value_size + min(column, p.value_size - 1);
  const float rate = Floats(p.rates).at[HEAD], bias = Floats(p.step_biases).at[HEAD];
  const float skip = Floats(p.skips).at[HEAD];

  precise vec4 state[2 * kPieces];
  UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) {
    state[i] = own.from != 0 ? part_of(own.from).at[i * kThreads] : vec4(0);
  }
  ROLLED for (uint row = own.first_row; row < own.first_row + own.rows; ++row) {
    const float x = Floats(row_at(p.values, row, p.value_stride)).at[at];
    const float size = softplus(Floats(row_at(p.steps, row, p.step_stride)).at[HEAD] + bias);
    precise const float keep = exp(rate * size), change = x * size;
    precise float sum = 0;
    UNROLLED for (uint i = 0; i < kPieces; ++i) {
      const uint first = 8 * (i * kDeltaSharers + sharer);
      const Piece k = load_piece(row_at(p.keys, row, p.key_stride) + group_at, first, kKeySize);
      const Piece q = load_piece(row_at(p.queries, row, p.query_stride) + group_at, first, kKeySize);
      UNROLLED for (uint j = 0; j < 2; ++j) {
        state[2 * i + j] = fma(k[j], vec4(change), state[2 * i + j] * keep);
        sum = add_dot(sum, state[2 * i + j], q[j]);
      }
    }
    UNROLLED for (uint bit = 1; bit < kDeltaSharers; bit *= 2) sum += subgroupShuffleXor(sum, bit);
    if (sharer == 0 && column < p.value_size) {
      Floats(row_at(p.result, row, gl_NumWorkGroups.y * p.value_size)).at[at] = fma(skip, x, sum);
    }
    const Address slot = RecurrentRows(p.rows).at[row].save;
    if (slot == 0) continue;
    UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) part_of(slot).at[i * kThreads] = state[i];
  }
}
