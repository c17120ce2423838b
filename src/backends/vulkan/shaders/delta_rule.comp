#version 460
// DeltaRule or SelectiveScan, a row at a time. A workgroup takes kDeltaColumns columns of one head's
// state through a sequence. Each column stays in the registers of kDeltaSharers neighbouring
// threads, so the state is read and written once. Rows are staged in shared memory, many at once,
// to hide their loads.

#include "common.glsl"
#include "activation.glsl"

layout(constant_id = 3) const uint kKeySize = 128;
layout(constant_id = 4) const bool kIsScan = false;
layout(push_constant) uniform Arguments { DeltaArguments p; };
POINTER(RecurrentRows, RecurrentRow, 8);

const uint kPieces = (kKeySize + 8 * kDeltaSharers - 1) / (8 * kDeltaSharers);  // of a thread
const uint kStaged = kKeySize > 128 ? kDeltaColumns / 2 : kDeltaColumns;        // rows
const uint kRowVectors = 2 * kPieces * kDeltaSharers;

shared vec4 queries[kStaged * kRowVectors], keys[kStaged * kRowVectors];
shared float values[kStaged * kDeltaColumns];
// Keep, strength, and the factors that normalize the query and the key; or keep, step and skip.
shared vec4 gates[kStaged];
shared uvec2 saves[kStaged];

#define SHARER (THREAD % kDeltaSharers)
#define TEAM (THREAD / kDeltaSharers)
#define HEAD gl_WorkGroupID.y

float team_sum(vec4 four) {
  precise float sum = (four.x + four.y) + (four.z + four.w);
  UNROLLED for (uint bit = 1; bit < kDeltaSharers; bit *= 2) sum += subgroupShuffleXor(sum, bit);
  return sum;
}

uint staged_at(uint stage, uint vector) {
  return stage * kRowVectors + vector * kDeltaSharers + SHARER;
}

// Each team stages one row.
void stage_row(uint row) {
  const uint key_head = kIsScan ? HEAD / (gl_NumWorkGroups.y / p.key_heads) : HEAD % p.key_heads;
  const Address query = row_at(p.queries, row, p.query_stride) + 4 * key_head * kKeySize;
  const Address key = row_at(p.keys, row, p.key_stride) + 4 * key_head * kKeySize;
  precise vec4 query_squares = vec4(0), key_squares = vec4(0);
  UNROLLED for (uint i = 0; i < kPieces; ++i) {
    const uint first = 8 * (i * kDeltaSharers + SHARER);
    const Piece q = load_piece(query, first, kKeySize), k = load_piece(key, first, kKeySize);
    UNROLLED for (uint j = 0; j < 2; ++j) {
      queries[staged_at(TEAM, 2 * i + j)] = q[j];
      keys[staged_at(TEAM, 2 * i + j)] = k[j];
      query_squares = fma(q[j], q[j], query_squares);
      key_squares = fma(k[j], k[j], key_squares);
    }
  }
  Floats value = Floats(row_at(p.values, row, p.value_stride) + 4 * HEAD * p.value_size);
  UNROLLED for (uint i = 0; i < kDeltaColumns; i += kDeltaSharers) {
    const uint column = gl_WorkGroupID.x * kDeltaColumns + i + SHARER;
    values[TEAM * kDeltaColumns + i + SHARER] = column < p.value_size ? value.at[column] : 0;
  }
  const float decay = Floats(row_at(p.decay, row, p.decay_stride)).at[HEAD];
  const float strength = Floats(row_at(p.strength, row, p.strength_stride)).at[HEAD];
  const float size = softplus(decay + Floats(p.decay_biases).at[HEAD]);
  vec4 row_gates = vec4(exp(Floats(p.rates).at[HEAD] * size), size, strength, 0);
  if (!kIsScan) {
    row_gates.yzw = vec3(times_sigmoid(vec4(1), vec4(strength)).x,
                         inversesqrt((team_sum(query_squares) + 1e-6) * float(kKeySize)),
                         inversesqrt(team_sum(key_squares) + 1e-6));
  }
  if (SHARER != 0) return;
  gates[TEAM] = row_gates;
  saves[TEAM] = unpackUint2x32(RecurrentRows(p.rows).at[row].save);
}

// The workgroup's part of a slot: [vector][thread].
Vectors part_of(Address slot) {
  const uint part = HEAD * gl_NumWorkGroups.x + gl_WorkGroupID.x;
  return Vectors(slot + p.offset + 16 * (part * 2 * kPieces * kThreads + THREAD));
}

void main() {
  const RecurrentRow own = RecurrentRows(p.rows).at[Words(p.first_rows).at[gl_WorkGroupID.z]];
  const uint column = gl_WorkGroupID.x * kDeltaColumns + TEAM, end = own.first_row + own.rows;
  precise vec4 state[2 * kPieces];
  UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) state[i] = vec4(0);
  if (own.from != 0) {
    UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) state[i] = part_of(own.from).at[i * kThreads];
  }
  ROLLED for (uint first = own.first_row; first < end; first += kStaged) {
    const uint count = min(kStaged, end - first);
    barrier();
    if (TEAM < count) stage_row(first + TEAM);
    barrier();
    ROLLED for (uint stage = 0; stage < count; ++stage) {
      const vec4 gate = gates[stage];
      precise vec4 recalled = vec4(0), answer = vec4(0);
      UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) {
        state[i] *= gate.x;
        if (!kIsScan) recalled = fma(state[i], keys[staged_at(stage, i)], recalled);
      }
      const float value = values[stage * kDeltaColumns + TEAM];
      precise const float change =
          kIsScan ? value * gate.y : (value - team_sum(recalled) * gate.w) * (gate.y * gate.w);
      UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) {
        state[i] = fma(keys[staged_at(stage, i)], vec4(change), state[i]);
        answer = fma(state[i], queries[staged_at(stage, i)], answer);
      }
      const float sum = team_sum(answer), result = kIsScan ? fma(gate.z, value, sum) : sum * gate.z;
      if (SHARER == 0 && column < p.value_size) {
        const Address row = row_at(p.result, first + stage, gl_NumWorkGroups.y * p.value_size);
        Floats(row).at[HEAD * p.value_size + column] = result;
      }
      const Address slot = packUint2x32(saves[stage]);
      if (slot == 0) continue;
      UNROLLED for (uint i = 0; i < 2 * kPieces; ++i) part_of(slot).at[i * kThreads] = state[i];
    }
  }
}
