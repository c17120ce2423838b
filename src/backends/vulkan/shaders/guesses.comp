#version 460
// What lets a draft be checked, and the next one be made, before the host has seen either. A thread
// takes one row, and one output.

#include "common.glsl"
#include "slots.glsl"

layout(push_constant) uniform Arguments { GuessArguments p; };

POINTER(OutputInfos, OutputInfo, 8);
POINTER(SampledOutputs, SampledOutput, 4);
POINTER(MovingRows, MovingRowInfo, 8);

Words words_of(int slot) { return Words(row_at(p.slot_words, slot, kSlotWordCount)); }

void accept(uint first) {
  OutputInfos outputs = OutputInfos(p.outputs);
  const uint guesses = outputs.at[first].guesses;
  if (guesses == 0) return;
  const int slot = outputs.at[first].slot;
  SampledOutputs results = SampledOutputs(p.results);
  uint accepted = 0;
  ROLLED for (; accepted < guesses; ++accepted) {
    const int guess = RowInfos(p.picked).at[min(first + accepted + 1, p.picked_rows - 1)].token;
    if (results.at[first + accepted].token != known_token(p.slot_words, slot, guess)) break;
  }
  words_of(slot).at[kSlotAccepted] = accepted;
  words_of(slot).at[kSlotLastSampled] = max(int(results.at[first + accepted].token), 0);
}

int accepted_before(RowInfos rows, uint i) {
  if (MovingRows(p.moving).at[rows.at[i].row].is_unsettled == 0) return 0;
  return int(words_of(rows.at[i].slot).at[kSlotAccepted]);
}

void move_row(RowInfos rows, uint i) {
  const int by = p.round == 0 ? accepted_before(rows, i) : p.stride;
  if (p.round > 0) rows.at[i].token = -1 - kSlotLastSampled;
  rows.at[i].position += by;
  rows.at[i].sequence_start += by;
  rows.at[i].sequence_end += by;
  rows.at[i].rope_time += by;
  rows.at[i].rope_row += by;
  rows.at[i].rope_column += by;
}

// Brings the step's tables from the round before to this one; see Step::rounds.
void start_round(uint i) {
  if (i < p.rows) {
    move_row(RowInfos(p.all), i);
    if (p.places != 0) {
      const int moved = accepted_before(RowInfos(p.all), i) + p.round * p.stride;
      Addresses later = Addresses(MovingRows(p.moving).at[i].places);
      Addresses(p.places).at[2 * i] = later.at[2 * moved];
      Addresses(p.places).at[2 * i + 1] = later.at[2 * moved + 1];
    }
  }
  if (i >= p.picked_rows) return;
  move_row(RowInfos(p.picked), i);
  OutputInfos outputs = OutputInfos(p.outputs);
  outputs.at[i].position += p.round == 0 ? accepted_before(RowInfos(p.picked), i) : 1;
  if (p.round > 0) outputs.at[i].guess_word += 1;
  outputs.at[i].noise_key =
      mix_bits(outputs.at[i].mixed_seed + 0x9e3779b97f4a7c15ul * (outputs.at[i].position + 1));
}

void main() {
  const uint i = gl_WorkGroupID.x * kThreads + THREAD;
  if (p.results == 0) {
    start_round(i);
  } else if (i < p.picked_rows) {
    accept(i);
  }
}
