#include "backends/cuda/step_data.h"

#include <algorithm>
#include <bit>

#include "base/sizes.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kAlignment = 16;
constexpr int kSections = 9;

}  // namespace

int64_t StepData::capacity(const Limits& limits, int groups) {
  const int64_t for_row =
      sizeof(RowInfo) + 2 * sizeof(QueryTile) + sizeof(DeltaRun) + sizeof(DeltaChunk);
  const int64_t for_output =
      sizeof(RowInfo) + sizeof(OutputInfo) + kMaxLogitBiases * sizeof(LogitBias);
  const int64_t pages = int64_t{limits.sequences} * (ceil_div(limits.context, kPageTokens) + 1);
  return limits.rows * for_row + limits.outputs * for_output + 4 * pages * groups +
         kSections * kAlignment;
}

StepData::StepData(const Limits& limits, int groups)
    : capacity_(capacity(limits, groups)),
      host_(allocate_pinned(capacity_)),
      device_(allocate_device(capacity_, "step descriptions")) {}

template <class T>
std::span<T> StepData::append(size_t count, const T*& on_device) {
  const int64_t at = used_;
  used_ += round_up<int64_t>(count * sizeof(T), kAlignment);
  if (used_ > capacity_) fail("a step is larger than the limits that its executor was built for");
  on_device = reinterpret_cast<const T*>(device_.get() + at);
  return {reinterpret_cast<T*>(host_.get() + at), count};
}

void StepData::append_runs(const Step& step, bool deterministic, Runs& runs) {
  const auto list = append(step.tokens.size(), runs.list);
  for (const StepSequence& sequence : step.sequences) {
    if (goes_in_tiles(sequence, deterministic)) continue;
    runs.most_rows = std::max(runs.most_rows, std::min(sequence.rows, kRunRows));
    for (int done = 0; done < sequence.rows;) {
      const int room = kRunRows - (deterministic ? (sequence.position + done) % kRunRows : 0);
      list[runs.count++] = {sequence.first_row + done, std::min(room, sequence.rows - done)};
      done += room;
    }
  }
}

void StepData::append_delta_runs(const Step& step, bool deterministic, DeltaRuns& delta) {
  const auto runs = append(step.sequences.size(), delta.runs);
  const auto chunks = append(step.tokens.size(), delta.chunks);
  delta.count = static_cast<int>(runs.size());
  auto by_row = runs.rbegin();
  for (const StepSequence& sequence : step.sequences) {
    DeltaRun run{sequence.first_row, sequence.rows, delta.chunk_count};
    const int end = run.first_row + run.rows;
    for (int first = run.first_row, row = first; row < end; ++row) {
      const int rows = row + 1 - first;
      if (rows < kDeltaChunkRows && row + 1 < end && step.saves[row] == kNoState) continue;
      chunks[run.first_chunk + run.chunks++] = {first, rows};
      first = row + 1;
    }
    if (deterministic || run.rows < run.chunks * kLeastDeltaChunkRows) {
      *by_row++ = run;
      continue;
    }
    runs[delta.chunked++] = run;
    delta.chunk_count += run.chunks, delta.chunked_rows += run.rows;
  }
}

Frame StepData::upload(const Step& step, bool deterministic, cudaStream_t stream) {
  used_ = 0;
  Frame frame{.step = &step, .one_row_each = step.sequences.size() == step.tokens.size()};
  frame.all.count = static_cast<int>(step.tokens.size());
  frame.picked.count = static_cast<int>(step.outputs.size());

  const auto rows = append(step.tokens.size(), frame.all.info);
  size_t tile_count = 0;
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    for (int i = 0; i < sequence.rows; ++i) {
      const int row = sequence.first_row + i;
      rows[row] = {step.tokens[row],
                   sequence.position + i,
                   step.types.empty() ? 0 : step.types[row],
                   sequence.slot,
                   sequence.first_page,
                   sequence.position,
                   end,
                   row,
                   sequence.state,
                   step.saves.empty() ? kNoState : step.saves[row]};
    }
    if (goes_in_tiles(sequence, deterministic))
      tile_count += ceil_div(sequence.rows, kQueryTileRows);
    frame.longest =
        std::max<int>(frame.longest, std::bit_ceil<unsigned>(std::max(end, kPageTokens)));
  }

  append_runs(step, deterministic, frame.runs);
  const auto tiles = append(tile_count, frame.tiles);
  for (const StepSequence& sequence : step.sequences) {
    if (!goes_in_tiles(sequence, deterministic)) continue;
    for (int i = 0; i < sequence.rows; i += kQueryTileRows) {
      tiles[frame.tile_count++] = {sequence.first_row + i,
                                   std::min(kQueryTileRows, sequence.rows - i)};
    }
  }
  // The longest first, so that the last to finish are short.
  std::ranges::sort(tiles, std::greater(),
                    [&](const QueryTile& tile) { return rows[tile.first_row].position; });

  if (!step.saves.empty()) append_delta_runs(step, deterministic, frame.delta);

  const auto picked = append(step.outputs.size(), frame.picked.info);
  const auto outputs = append(step.outputs.size(), frame.outputs);
  frame.picks_all = frame.picked.count == frame.all.count;
  int bias_count = 0;
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const StepOutput& output = step.outputs[i];
    const auto biases = static_cast<int>(output.logit_bias.size());
    picked[i] = rows[output.row];
    frame.picks_all &= output.row == static_cast<int>(i);
    outputs[i] = {output.sampling, picked[i].slot,      picked[i].position,
                  output.score,    output.top_logprobs, bias_count,
                  biases};
    bias_count += biases;
  }

  const size_t groups = step.pages.size();
  const auto pages = append(groups ? groups * step.pages[0].size() : 0, frame.pages);
  for (size_t group = 0; group < groups; ++group) {
    for (size_t i = 0; i < step.pages[group].size(); ++i) {
      pages[i * groups + group] = step.pages[group][i];
    }
  }

  auto bias = append(bias_count, frame.biases).begin();
  for (const StepOutput& output : step.outputs) {
    for (const auto& [token, value] : output.logit_bias) *bias++ = {token, value};
  }
  check(cudaMemcpyAsync(device_.get(), host_.get(), used_, cudaMemcpyHostToDevice, stream),
        "copying a step");
  return frame;
}

}  // namespace lanner::cuda
