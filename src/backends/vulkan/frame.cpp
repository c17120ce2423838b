#include "backends/vulkan/frame.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "backends/common/step_tables.h"
#include "program/noise.h"

namespace lanner::vulkan {
namespace {

// Steps with smaller tables, or shorter sequences, share their recorded commands.
constexpr int64_t kLeastBytes = 1024;
constexpr int kLeastLength = 256;

using LogitBias = std::pair<Token, float>;

OutputInfo info_of(const Step& step, size_t index, const RowInfo& row) {
  const StepOutput& output = step.outputs[index];
  const Sampling& sampling = output.sampling;
  return {.noise_key = noise_key(sampling.seed, row.position),
          .mixed_seed = mix_bits(sampling.seed),
          .bias_count = static_cast<uint>(output.logit_bias.size()),
          .temperature = sampling.temperature,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .repetition_penalty = sampling.repetition_penalty,
          .presence_penalty = sampling.presence_penalty,
          .frequency_penalty = sampling.frequency_penalty,
          .top_k = sampling.top_k,
          .top_logprobs = output.top_logprobs,
          .slot = row.slot,
          .score = output.score,
          .penalized = sampling.has_penalties(),
          .provisional = output.provisional,
          .uncounted = static_cast<uint>(output.uncounted.size()),
          .position = row.position,
          .guesses = static_cast<uint>(guesses_after(step, index)),
          .guess_word = static_cast<uint>(guess_word(step, index))};
}

void share_attention(const Step& step, Tiling tiling, TableWriter& writer, Frame& frame) {
  const auto lone = writer.append<uint>(step.tokens.size(), frame.lone.infos);
  const auto runs = writer.append<QueryTile>(step.tokens.size(), frame.runs.infos);
  const auto indices =
      writer.append<uint>(std::max(frame.all.count, frame.picked.count), frame.indices);
  std::iota(indices.begin(), indices.end(), 0);
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.rows > tiling.run_rows) continue;
    for (int row = sequence.first_row, end = row + sequence.rows; row < end;) {
      const auto count = static_cast<uint>(rows_before_span(step, row, end - row));
      runs[frame.runs.count++] = {static_cast<uint>(row), count, frame.lone.count};
      for (uint i = 0; i < count; ++i) lone[frame.lone.count++] = row++;
    }
  }
  const std::vector<PrefillTile> cut = prefill_tiles(step, tiling.run_rows, tiling.tile_rows);
  const auto tiles = writer.append<QueryTile>(cut.size(), frame.tiles.infos);
  for (const PrefillTile& tile : cut) {
    tiles[frame.tiles.count++] = {static_cast<uint>(tile.first_row), static_cast<uint>(tile.rows)};
  }
}

void describe_states(const Step& step, const StateSlots& states, TableWriter& writer,
                     Frame& frame) {
  const auto rows = writer.append<RecurrentRow>(step.saves.size(), frame.recurrent_rows);
  const auto first_rows = writer.append<uint>(step.sequences.size(), frame.first_rows.infos);
  for (const StepSequence& sequence : step.sequences) {
    const uint first = sequence.first_row, count = sequence.rows;
    first_rows[frame.first_rows.count++] = first;
    for (uint row = first; row < first + count; ++row) {
      rows[row] = {states.slot(sequence.state), states.slot(step.saves[row]), first, count};
    }
  }
}

std::array<Address, 2> addresses_of(const KeptMemory& kept, RowPlaces places) {
  return {kept.address(places.own), kept.address(places.before)};
}

void describe_places(const Step& step, const KeptMemory& kept, TableWriter& writer, Frame& frame) {
  const auto rows = writer.append<std::array<Address, 2>>(step.tokens.size(), frame.places);
  for_each_row(step, [&](const StepSequence& sequence, int row, int position) {
    rows[row] = addresses_of(kept, kept.layout.places_of(step, sequence, position));
  });
}

}  // namespace

int64_t description_capacity(const Program& program, const Limits& limits) {
  const int64_t for_row =
      sizeof(RowInfo) + 5 * sizeof(uint) + 2 * sizeof(QueryTile) + sizeof(RecurrentRow) +
      sizeof(float) * round_up(spliced_width(program), 2) + 2 * sizeof(Address) + sizeof(MovingRow);
  const int64_t for_output = sizeof(RowInfo) + 2 * sizeof(uint) + sizeof(OutputInfo) +
                             (kMaxLogitBiases + kMaxUncounted) * sizeof(LogitBias);
  return limits.rows * for_row + limits.outputs * for_output +
         int64_t{2 * sizeof(Address)} * most_later_places(limits) +
         int64_t{sizeof(Address)} * most_page_entries(limits, kPageTokens, program.groups.size());
}

// What varies in length between decode steps comes last, and is found through the rest.
Frame describe(const Step& step, const KvCache& cache, const StateSlots& states,
               const KeptMemory& kept, Tiling tiling, int spliced_floats, std::span<std::byte> out,
               Address target) {
  TableWriter writer(out, target, sizeof(Address));
  Frame frame{.all = {static_cast<uint32_t>(step.tokens.size())},
              .picked = {static_cast<uint32_t>(step.outputs.size())},
              .picks_all = picks_all_rows(step),
              .has_spans = has_spans(step),
              .has_adapters = step.has_adapters(),
              .longest = static_cast<uint32_t>(length_bucket(step, kLeastLength))};
  const auto rows = writer.append<RowInfo>(frame.all.count, frame.all.infos);
  const auto picked = writer.append<RowInfo>(frame.picked.count, frame.picked.infos);
  const auto outputs = writer.append<OutputInfo>(frame.picked.count, frame.outputs);
  share_attention(step, tiling, writer, frame);
  if (!step.saves.empty()) describe_states(step, states, writer, frame);
  if (kept.layout.width() > 0) describe_places(step, kept, writer, frame);
  const auto moving = writer.append<MovingRow>(step.rounds > 0 ? rows.size() : 0, frame.moving);

  Address tables = 0;
  interleave_pages(step, writer.append<Address>(page_entries(step), tables),
                   [&](size_t group, int32_t page) { return cache.page(group, page); });

  for_each_row(step, [&](const StepSequence& sequence, int row, int position) {
    const RowDetails details = step.details_of(sequence, row);
    rows[row] = {.pages = tables + sizeof(Address) * step.pages.size() * sequence.first_page,
                 .token = step.tokens[row],
                 .position = position,
                 .type = token_type(step, row),
                 .slot = sequence.slot,
                 .row = row,
                 .sequence_start = sequence.position,
                 .sequence_end = sequence.position + sequence.rows,
                 .rope_time = details.rope[0],
                 .rope_row = details.rope[1],
                 .rope_column = details.rope[2],
                 .span_end = details.span_end,
                 .adapter = sequence.adapter};
    frame.mean_keys += (position + 1.0) / frame.all.count;
  });
  describe_moves(writer, step, kept.layout, moving,
                 [&](RowPlaces places) { return addresses_of(kept, places); });
  append_spliced(writer, step, spliced_floats,
                 [&](int row, Address address) { rows[row].spliced = address; });
  for (size_t i = 0; i < outputs.size(); ++i) {
    const StepOutput& output = step.outputs[i];
    picked[i] = rows[output.row];
    outputs[i] = info_of(step, i, picked[i]);
    const auto biases = writer.append<LogitBias>(output.logit_bias.size() + output.uncounted.size(),
                                                 outputs[i].biases);
    auto next = std::ranges::copy(output.logit_bias, biases.begin()).out;
    for (const Token token : output.uncounted) *next++ = {token, 0};
  }
  frame.bytes = std::min<int64_t>(
      std::bit_ceil<uint64_t>(std::max(writer.used_bytes(), kLeastBytes)), std::ssize(out));
  return frame;
}

}  // namespace lanner::vulkan
