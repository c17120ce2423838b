#include "backends/vulkan/frame.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/sizes.h"
#include "program/noise.h"

namespace lanner::vulkan {
namespace {

constexpr int kMostRowsAlone = 8;  // of a sequence, if there are tiles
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

void share_attention(const Step& step, int tile_rows, Writer& writer, Frame& frame) {
  const auto lone = writer.append<uint>(step.tokens.size(), frame.lone.infos);
  frame.lone_picked.count = frame.picked.count;
  const auto picked = writer.append<uint>(frame.picked.count, frame.lone_picked.infos);
  std::iota(picked.begin(), picked.end(), 0);
  std::vector<std::pair<int, QueryTile>> by_position;
  for (const StepSequence& sequence : step.sequences) {
    const bool tiled = tile_rows != 0 && sequence.rows > kMostRowsAlone;
    for (int i = 0; i < sequence.rows; i += tiled ? tile_rows : 1) {
      const uint row = sequence.first_row + i, rows = std::min(tile_rows, sequence.rows - i);
      if (tiled) by_position.push_back({sequence.position + i, {row, rows}});
      if (!tiled) lone[frame.lone.count++] = row;
    }
  }
  // The longest first, so that the last to finish are short.
  std::ranges::sort(by_position, std::greater{}, &std::pair<int, QueryTile>::first);
  const auto tiles = writer.append<QueryTile>(by_position.size(), frame.tiles.infos);
  for (const auto& [position, tile] : by_position) tiles[frame.tiles.count++] = tile;
}

}  // namespace

int64_t description_capacity(const Limits& limits, size_t groups) {
  const int64_t for_row = sizeof(RowInfo) + 2 * sizeof(uint) + sizeof(QueryTile);
  const int64_t for_output =
      sizeof(RowInfo) + 2 * sizeof(uint) + sizeof(OutputInfo) + kMaxLogitBiases * sizeof(LogitBias);
  const int64_t for_sequence =
      sizeof(Address) * groups * (ceil_div(limits.context, kPageTokens) + 1);
  return limits.rows * for_row + limits.outputs * for_output + limits.sequences * for_sequence;
}

// What varies in length between decode steps comes last, and is found through the rest.
Frame describe(const Step& step, const KvCache& cache, int tile_rows, std::span<std::byte> out,
               Address target) {
  Writer writer(out, target);
  Frame frame{.all = {static_cast<uint32_t>(step.tokens.size())},
              .picked = {static_cast<uint32_t>(step.outputs.size())}};
  const auto rows = writer.append<RowInfo>(frame.all.count, frame.all.infos);
  const auto picked = writer.append<RowInfo>(frame.picked.count, frame.picked.infos);
  const auto outputs = writer.append<OutputInfo>(frame.picked.count, frame.outputs);
  share_attention(step, tile_rows, writer, frame);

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
      rows[row] = {table, step.tokens[row], position, sequence.slot, row, sequence.position, end};
    }
    frame.mean_keys += (sequence.position + 1 + end) / 2.0 * sequence.rows / frame.all.count;
    frame.longest = std::max(frame.longest, std::bit_ceil<uint32_t>(std::max(end, 256)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const StepOutput& output = step.outputs[i];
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
