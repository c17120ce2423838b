#include "backends/vulkan/frame.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/sizes.h"
#include "program/noise.h"

namespace lanner::vulkan {
namespace {

constexpr int64_t kLeastBytes = 1024;

using LogitBias = std::pair<Token, float>;

// Hands out consecutive arrays, aligned for addresses.
class Writer {
 public:
  Writer(std::span<std::byte> out, Address target) : out_(out), target_(target) {}

  int64_t used() const { return used_; }

  template <class T>
  std::span<T> append(size_t count, Address& address) {
    const int64_t at = std::exchange(used_, used_ + round_up<int64_t>(count * sizeof(T), 8));
    if (used_ > std::ssize(out_))
      fail("a step is larger than the limits that its executor was built for");
    address = target_ + at;
    return {reinterpret_cast<T*>(out_.data() + at), count};
  }

 private:
  std::span<std::byte> out_;
  Address target_;
  int64_t used_ = 0;
};

OutputInfo info_of(const StepOutput& output, const RowInfo& row) {
  const Sampling& sampling = output.sampling;
  return {.noise_key = noise_key(sampling.seed, row.position),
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
          .penalized = sampling.has_penalties()};
}

void share_attention(const Step& step, Tiling tiling, Writer& writer, Frame& frame) {
  const auto lone = writer.append<uint>(step.tokens.size(), frame.lone.infos);
  const auto runs = writer.append<QueryTile>(step.tokens.size(), frame.runs.infos);
  const auto indices =
      writer.append<uint>(std::max(frame.all.count, frame.picked.count), frame.indices);
  std::iota(indices.begin(), indices.end(), 0);
  std::vector<std::pair<int, QueryTile>> by_position;
  for (const StepSequence& sequence : step.sequences) {
    const bool tiled = sequence.rows > tiling.run_rows;
    if (!tiled) {
      runs[frame.runs.count++] = {static_cast<uint>(sequence.first_row),
                                  static_cast<uint>(sequence.rows), frame.lone.count};
    }
    for (int i = 0; i < sequence.rows; i += tiled ? tiling.tile_rows : 1) {
      const uint row = sequence.first_row + i, rows = std::min(tiling.tile_rows, sequence.rows - i);
      if (tiled) by_position.push_back({sequence.position + i, {row, rows}});
      if (!tiled) lone[frame.lone.count++] = row;
    }
  }
  // The longest first, so that the last to finish are short.
  std::ranges::sort(by_position, std::greater{}, &std::pair<int, QueryTile>::first);
  const auto tiles = writer.append<QueryTile>(by_position.size(), frame.tiles.infos);
  for (const auto& [position, tile] : by_position) tiles[frame.tiles.count++] = tile;
}

void describe_states(const Step& step, const StateSlots& states, Writer& writer, Frame& frame) {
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

}  // namespace

int64_t description_capacity(const Limits& limits, size_t groups) {
  const int64_t for_row =
      sizeof(RowInfo) + 5 * sizeof(uint) + 2 * sizeof(QueryTile) + sizeof(RecurrentRow);
  const int64_t for_output =
      sizeof(RowInfo) + 2 * sizeof(uint) + sizeof(OutputInfo) + kMaxLogitBiases * sizeof(LogitBias);
  const int64_t for_sequence =
      sizeof(Address) * groups * (ceil_div(limits.context, kPageTokens) + 1);
  return limits.rows * for_row + limits.outputs * for_output + limits.sequences * for_sequence;
}

// What varies in length between decode steps comes last, and is found through the rest.
Frame describe(const Step& step, const KvCache& cache, const StateSlots& states, Tiling tiling,
               std::span<std::byte> out, Address target) {
  Writer writer(out, target);
  Frame frame{.all = {static_cast<uint32_t>(step.tokens.size())},
              .picked = {static_cast<uint32_t>(step.outputs.size())}};
  const auto rows = writer.append<RowInfo>(frame.all.count, frame.all.infos);
  const auto picked = writer.append<RowInfo>(frame.picked.count, frame.picked.infos);
  const auto outputs = writer.append<OutputInfo>(frame.picked.count, frame.outputs);
  share_attention(step, tiling, writer, frame);
  if (states.slot_bytes() > 0) describe_states(step, states, writer, frame);

  const size_t groups = step.pages.size();
  Address tables = 0;
  const auto pages = writer.append<Address>(groups ? groups * step.pages[0].size() : 0, tables);
  for (size_t i = 0; i < pages.size(); ++i)
    pages[i] = cache.page(i % groups, step.pages[i % groups][i / groups]);

  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    const Address table = tables + sizeof(Address) * groups * sequence.first_page;
    for (int position = sequence.position, row = sequence.first_row; position < end;
         ++position, ++row) {
      rows[row] = {.pages = table,
                   .token = step.tokens[row],
                   .position = position,
                   .type = step.types.empty() ? 0 : step.types[row],
                   .slot = sequence.slot,
                   .row = row,
                   .sequence_start = sequence.position,
                   .sequence_end = end};
    }
    frame.mean_keys += (sequence.position + 1 + end) / 2.0 * sequence.rows / frame.all.count;
    frame.longest = std::max(frame.longest, std::bit_ceil<uint32_t>(std::max(end, 256)));
  }
  frame.picks_all = frame.picked.count == frame.all.count;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const StepOutput& output = step.outputs[i];
    frame.picks_all &= output.row == static_cast<int>(i);
    picked[i] = rows[output.row];
    outputs[i] = info_of(output, picked[i]);
    const auto biases = writer.append<LogitBias>(output.logit_bias.size(), outputs[i].biases);
    std::ranges::copy(output.logit_bias, biases.begin());
  }
  frame.bytes = std::min<int64_t>(std::bit_ceil<uint64_t>(std::max(writer.used(), kLeastBytes)),
                                  std::ssize(out));
  return frame;
}

}  // namespace lanner::vulkan
