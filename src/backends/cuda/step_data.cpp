#include "backends/cuda/step_data.h"

#include <algorithm>

namespace lanner::cuda {
namespace {

constexpr int64_t kAlignment = 16;
constexpr int kSections = 12;

// A sequence with so many rows fills a card with its runs alone.
constexpr int kLeastPromptRows = 128;
// Beside so many decodes for each further row, rows go alone, as the fastest kernels take them.
constexpr int kDecodesForARow = 8;

void append_runs(TableWriter& writer, const Step& step, bool deterministic, Runs& runs) {
  const auto list = writer.append(step.tokens.size(), runs.list);
  int balance = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (goes_in_tiles(sequence, deterministic)) continue;
    balance += sequence.rows == 1 ? 1 : -kDecodesForARow * (sequence.rows - 1);
  }
  const int longest = balance >= 0 ? 1 : kRunRows;
  for (const bool of_prompts : {false, true}) {
    for (const StepSequence& sequence : step.sequences) {
      const bool is_prompt = longest > 1 && sequence.rows >= kLeastPromptRows;
      if (goes_in_tiles(sequence, deterministic) || is_prompt != of_prompts) continue;
      if (!is_prompt) runs.most_rows = std::max(runs.most_rows, std::min(sequence.rows, longest));
      for (int done = 0; done < sequence.rows;) {
        const int room = longest - (deterministic ? (sequence.position + done) % longest : 0);
        const int row = sequence.first_row + done;
        const int rows = rows_before_span(step, row, std::min(room, sequence.rows - done));
        list[runs.count++] = {row, rows};
        runs.of_prompts += of_prompts;
        done += rows;
      }
    }
  }
}

void append_delta_runs(TableWriter& writer, const Step& step, bool deterministic,
                       DeltaRuns& delta) {
  const auto runs = writer.append(step.sequences.size(), delta.runs);
  const auto chunks = writer.append(step.tokens.size(), delta.chunks);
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

// Fills in `outputs`, and appends the biases that they point to.
void describe_outputs(TableWriter& writer, const Step& step, std::span<const RowInfo> rows,
                      std::span<OutputInfo> outputs) {
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const StepOutput& output = step.outputs[i];
    outputs[i] = {.sampling = output.sampling,
                  .slot = rows[output.row].slot,
                  .position = rows[output.row].position,
                  .score = output.score,
                  .top_logprobs = output.top_logprobs,
                  .biases = static_cast<int>(output.logit_bias.size()),
                  .uncounted = static_cast<int>(output.uncounted.size()),
                  .provisional = output.provisional,
                  .guesses = guesses_after(step, i),
                  .guess_word = guess_word(step, i)};
    const size_t count = output.logit_bias.size() + output.uncounted.size();
    auto bias = writer.append(count, outputs[i].bias_list).begin();
    for (const auto& [token, value] : output.logit_bias) *bias++ = {token, value};
    for (const Token token : output.uncounted) *bias++ = {token, 0};
  }
}

}  // namespace

int first_decodes(const Step& step) {
  const auto longer =
      std::ranges::find_if(step.sequences, [](const StepSequence& one) { return one.rows > 1; });
  return static_cast<int>(longer - step.sequences.begin());
}

int64_t StepData::capacity(const Program& program, const Limits& limits) {
  const int64_t for_row = sizeof(RowInfo) + sizeof(RowPlaces) + sizeof(MovingRow) +
                          2 * sizeof(QueryTile) + sizeof(DeltaRun) + sizeof(DeltaChunk) +
                          round_up<int64_t>(sizeof(float) * spliced_width(program), kAlignment);
  const int64_t for_output =
      sizeof(RowInfo) + sizeof(OutputInfo) + (kMaxLogitBiases + kMaxUncounted) * sizeof(LogitBias);
  return (limits.rows + limits.outputs) * int64_t{sizeof(AdapterTile)} + limits.rows * for_row +
         limits.outputs * for_output + int64_t{sizeof(RowPlaces)} * most_later_places(limits) +
         limits.sequences * kAlignment +
         4 * most_page_entries(limits, kPageTokens, program.groups.size()) + kSections * kAlignment;
}

StepData::StepData(const Program& program, const Limits& limits)
    : kept_(program, limits, kPageTokens),
      spliced_width_(spliced_width(program)),
      capacity_(capacity(program, limits)),
      host_(allocate_pinned(capacity_)),
      device_(allocate_device(capacity_, "step tables")) {}

// The tables whose length varies between steps of one shape, from the pages on, come last.
Frame StepData::upload(const Step& step, bool deterministic, cudaStream_t stream) {
  TableWriter writer(std::as_writable_bytes(std::span(host_.get(), capacity_)),
                     reinterpret_cast<uintptr_t>(device_.get()), kAlignment);
  Frame frame{.step = &step,
              .all = {static_cast<int>(step.tokens.size())},
              .picked = {static_cast<int>(step.outputs.size())},
              .one_row_each = step.sequences.size() == step.tokens.size(),
              .first_decodes = first_decodes(step),
              .picks_all = picks_all_rows(step),
              .has_spans = has_spans(step),
              .longest = length_bucket(step, kPageTokens)};

  const auto rows = writer.append(step.tokens.size(), frame.all.info);
  for_each_row(step, [&](const StepSequence& sequence, int row, int position) {
    const RowDetails details = step.details_of(sequence, row);
    rows[row] = {step.tokens[row],
                 position,
                 token_type(step, row),
                 sequence.slot,
                 sequence.first_page,
                 sequence.position,
                 sequence.position + sequence.rows,
                 row,
                 sequence.state,
                 step.saves.empty() ? kNoState : step.saves[row],
                 details.rope[0],
                 details.rope[1],
                 details.rope[2],
                 details.span_end};
  });

  if (kept_.width() > 0) {
    const auto places = writer.append(step.tokens.size(), frame.places);
    for_each_row(step, [&](const StepSequence& sequence, int row, int position) {
      places[row] = kept_.places_of(step, sequence, position);
    });
  }

  append_runs(writer, step, deterministic, frame.runs);
  const std::vector<PrefillTile> cut =
      prefill_tiles(step, most_untiled_rows(deterministic), kQueryTileRows);
  const auto tiles = writer.append(cut.size(), frame.tiles);
  int first_page = INT32_MAX, end_page = 0;
  for (const PrefillTile& tile : cut) {
    tiles[frame.tile_count++] = {tile.first_row, tile.rows};
    const RowInfo& row = rows[tile.first_row];
    first_page = std::min(first_page, row.first_page);
    end_page = std::max(end_page, row.first_page + ceil_div(row.end_position, kPageTokens));
    frame.tiled_keys += tile.position + tile.rows;
  }
  if (!cut.empty()) frame.tiled_pages = {first_page, end_page - first_page};

  if (!step.saves.empty()) append_delta_runs(writer, step, deterministic, frame.delta);
  const auto picked = writer.append(step.outputs.size(), frame.picked.info);
  const auto outputs = writer.append(step.outputs.size(), frame.outputs);
  const auto moving = writer.append(step.rounds > 0 ? rows.size() : 0, frame.moving);
  for (const Rows kind : {Rows::All, Rows::Picked}) {
    RowSet& set = kind == Rows::All ? frame.all : frame.picked;
    const std::vector<AdapterTile> own = adapter_tiles(step, kind);
    std::ranges::copy(own, writer.append(own.size(), set.adapter_tiles).begin());
    set.adapter_tile_count = static_cast<int>(own.size());
  }
  interleave_pages(step, writer.append(page_entries(step), frame.pages),
                   [](size_t, int32_t page) { return page; });
  describe_outputs(writer, step, rows, outputs);
  describe_moves(writer, step, kept_, moving, [](RowPlaces places) { return places; });
  append_spliced(writer, step, spliced_width_, [&](int row, uint64_t address) {
    rows[row].spliced = reinterpret_cast<const float*>(address);
  });
  for (size_t i = 0; i < picked.size(); ++i) picked[i] = rows[step.outputs[i].row];
  check(cudaMemcpyAsync(device_.get(), host_.get(), writer.used_bytes(), cudaMemcpyHostToDevice,
                        stream),
        "copying a step");
  return frame;
}

}  // namespace lanner::cuda
