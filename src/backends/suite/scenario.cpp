#include "backends/suite/scenario.h"

#include <algorithm>

#include "backends/common/step_tables.h"
#include "base/error.h"
#include "base/sizes.h"

namespace lanner::suite {
namespace {

Random random_at(Place place, int stream) {
  return Random(uint64_t(stream) << 48 | uint64_t(place.sequence) << 32 | place.position);
}

// One cache group's page tables. The page released last is taken first, so it holds stale tokens.
class PageTables {
 public:
  PageTables(int window, int page_tokens) : window_(window), page_tokens_(page_tokens) {}

  int pages() const { return pages_; }

  const std::vector<int32_t>& cover(int sequence, int position, int rows) {
    std::vector<int32_t>& table = tables_[sequence];
    if (window_ != 0) release(table, (position - window_ + 1) / page_tokens_);
    while (std::ssize(table) < ceil_div(position + rows, page_tokens_)) {
      if (free_.empty()) free_.push_back(pages_++);
      table.push_back(free_.back());
      free_.pop_back();
    }
    return table;
  }

  void finish(int sequence) { release(tables_[sequence], std::ssize(tables_[sequence])); }

 private:
  void release(std::vector<int32_t>& table, int64_t count) {
    for (int i = 0; i < count; ++i) {
      if (table[i] != kNoPage) free_.push_back(std::exchange(table[i], kNoPage));
    }
  }

  int window_, page_tokens_, pages_ = 0;
  std::map<int, std::vector<int32_t>> tables_;
  std::vector<int32_t> free_;
};

// Odd sequences update their state in place, and even ones move to another slot at every step. A
// slot that is given up is taken again from the next step on, and so holds a stale state.
class SlotTable {
 public:
  explicit SlotTable(const std::map<int, Place>& forks) : forks_(forks) {
    for (const auto& [sequence, place] : forks) {
      if (!snapshots_.contains(place)) snapshots_[place] = slots_++;
    }
  }

  int slots() const { return slots_; }

  // Adds the saves of a chunk that starts at `first`, and returns the slot that it goes on from.
  int32_t add_chunk(Place first, int rows, bool is_last, std::vector<int32_t>& saves) {
    const auto fork = forks_.find(first.sequence);
    const int32_t start = fork == forks_.end() ? kNoState : snapshots_.at(fork->second);
    int32_t& current = current_.try_emplace(first.sequence, start).first->second;
    const int32_t from = current;
    for (int i = 0; i < rows; ++i) {
      const auto snapshot = snapshots_.find({first.sequence, first.position + i});
      saves.push_back(snapshot == snapshots_.end() ? kNoState : snapshot->second);
    }
    const bool owns = from >= std::ssize(snapshots_);
    if (saves.back() == kNoState && !is_last) {
      saves.back() = owns && first.sequence % 2 == 1 ? from : take();
    }
    current = saves.back();
    if (owns && current != from) given_up_.push_back(from);
    return from;
  }

  void end_step() {
    free_.insert(free_.end(), given_up_.begin(), given_up_.end());
    given_up_.clear();
  }

 private:
  int32_t take() {
    if (free_.empty()) return slots_++;
    const int32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }

  const std::map<int, Place>& forks_;
  int slots_ = 0;
  std::map<Place, int32_t> snapshots_;  // these have the first slots
  std::map<int, int32_t> current_;
  std::vector<int32_t> free_, given_up_;
};

struct PlannedStep {
  Step step;
  std::vector<Place> rows, picked;
};

// Turns a schedule into steps, and finds the limits and pages that they need.
class Planner {
 public:
  std::vector<PlannedStep> steps;
  Limits limits{.rows = 1, .sequences = 1, .outputs = 1, .context = 1};
  std::vector<int> pages;

  Planner(const Scenario& scenario, const Schedule& schedule, int page_tokens)
      : scenario_(scenario),
        picks_(std::ranges::count(scenario.program.buffers, Rows::Picked, &Buffer::rows) > 0),
        states_(scenario.forks) {
    for (const auto& [sequence, place] : scenario.forks) positions_[sequence] = place.position + 1;
    for (const CacheGroup& group : scenario.program.groups) {
      tables_.emplace_back(group.window, page_tokens);
    }
    std::map<int, const Chunk*> last_chunks;
    for (const auto& chunks : schedule) {
      for (const Chunk& chunk : chunks) last_chunks[chunk.sequence] = &chunk;
    }
    limits.sequences = scenario.slots != 0 ? scenario.slots : last_chunks.rbegin()->first + 1;

    for (const auto& chunks : schedule) {
      PlannedStep& planned = steps.emplace_back();
      planned.step.pages.resize(tables_.size());
      planned.step.inputs.resize(scenario.program.inputs.size());
      for (const Chunk& chunk : chunks) {
        add_chunk(chunk, last_chunks[chunk.sequence] == &chunk, planned);
      }
      states_.end_step();
      for (const Chunk& chunk : chunks) {
        if (last_chunks[chunk.sequence] != &chunk) continue;
        for (PageTables& tables : tables_) tables.finish(chunk.sequence);
      }
      limits.rows = std::max<int>(limits.rows, planned.rows.size());
      limits.outputs = std::max<int>(limits.outputs, planned.picked.size());
    }
    limits.state_slots = states_.slots();
    shuffle_pages();
  }

 private:
  void add_chunk(const Chunk& chunk, bool is_last, PlannedStep& planned) {
    Step& step = planned.step;
    int& position = positions_.try_emplace(chunk.sequence, scenario_.first_position).first->second;
    step.sequences.push_back(
        {.slot = limits.sequences - 1 - chunk.sequence % limits.sequences,
         .first_row = static_cast<int>(step.tokens.size()),
         .rows = chunk.rows,
         .position = position,
         .first_page = step.pages.empty() ? 0 : static_cast<int>(step.pages[0].size())});
    step.sequences.back().rope_shift = chunk.sequence % 2 * scenario_.rope_shift;
    if (const int turn = chunk.sequence % (scenario_.adapters + 1); turn < scenario_.adapters) {
      step.sequences.back().adapter = turn;
    }
    if (!scenario_.program.states.empty()) {
      step.sequences.back().state =
          states_.add_chunk({chunk.sequence, position}, chunk.rows, is_last, step.saves);
    }
    for (size_t group = 0; group < tables_.size(); ++group) {
      const auto& table = tables_[group].cover(chunk.sequence, position, chunk.rows);
      step.pages[group].insert(step.pages[group].end(), table.begin(), table.end());
    }
    for (int i = 0; i < chunk.rows; ++i) {
      const Place place{chunk.sequence, position++};
      if (picks_ && (scenario_.picks_first_rows ? i : chunk.rows - 1 - i) < chunk.picked) {
        add_output(place, chunk.samples && i == chunk.rows - 1, planned);
      }
      step.tokens.push_back(i == 0 && chunk.last_sampled ? kLastSampled
                                                         : scenario_.token_at(place));
      planned.rows.push_back(place);
      add_inputs(place, i, step);
      add_type(place, step);
      if (scenario_.edit_details) add_details(place, step);
    }
    limits.context = std::max(limits.context, position);
  }

  void add_output(Place place, bool samples, PlannedStep& planned) const {
    StepOutput output{.row = static_cast<int>(planned.rows.size()),
                      .sequence = static_cast<int>(planned.step.sequences.size()) - 1};
    if (!samples) output.score = scenario_.token_at({place.sequence, place.position + 1});
    if (scenario_.edit_output) scenario_.edit_output(place, output);
    planned.step.outputs.push_back(std::move(output));
    planned.picked.push_back(place);
  }

  // A step of even sequences alone has no types.
  void add_type(Place place, Step& step) const {
    const bool typed = scenario_.token_types > 0 && place.sequence % 2 == 1;
    if (typed || !step.types.empty()) step.types.resize(step.tokens.size());
    if (typed) step.types.back() = random_at(place, 100).below(scenario_.token_types);
  }

  void add_details(Place place, Step& step) const {
    const int turn = place.position + step.sequences.back().rope_shift;
    RowDetails& own = step.details.emplace_back(RowDetails{{turn, turn, turn}});
    scenario_.edit_details(place, own);
    if (own.floats == kNoFloats) return;
    const int width = spliced_width(scenario_.program);
    own.floats = std::ssize(step.spliced);
    step.spliced.resize(own.floats + width);
    random_at(place, 101).fill(std::span(step.spliced).last(width));
  }

  void add_inputs(Place place, int row_in_chunk, Step& step) const {
    for (int input = 0; input < std::ssize(step.inputs); ++input) {
      const int width = scenario_.program.inputs[input].value.width;
      step.inputs[input].resize(step.inputs[input].size() + width);
      const std::span<float> values = std::span(step.inputs[input]).last(width);
      Random random = random_at(place, input + 1);
      random.fill(values);
      if (scenario_.edit_input) scenario_.edit_input({input, place, row_in_chunk, values, random});
    }
  }

  void shuffle_pages() {
    for (size_t group = 0; group < tables_.size(); ++group) {
      pages.push_back(tables_[group].pages() + 2);
      const std::vector<int> shuffled = Random(group).permutation(pages.back());
      for (PlannedStep& planned : steps) {
        for (int32_t& page : planned.step.pages[group]) {
          if (page != kNoPage) page = shuffled[page];
        }
      }
    }
  }

  const Scenario& scenario_;
  bool picks_;
  SlotTable states_;
  std::vector<PageTables> tables_;
  std::map<int, int> positions_;
};

void record(const Program& program, const PlannedStep& planned, int step, const StepResult& result,
            Trace& trace) {
  const auto keep = [&](const std::string& name, Value value, std::span<const float> floats) {
    const bool all = program.buffers[value.buffer].rows == Rows::All;
    const std::vector<Place>& places = all ? planned.rows : planned.picked;
    if (floats.size() != places.size() * value.width) {
      fail("step {} gave {} floats of {}, expected {} rows of {}", step, floats.size(), name,
           places.size(), value.width);
    }
    for (int row = 0; row < std::ssize(places); ++row) {
      const auto values = floats.subspan(static_cast<size_t>(row) * value.width, value.width);
      trace.values[name][places[row]] = {
          step, row, static_cast<int>(places.size()), {values.begin(), values.end()}};
    }
  };
  const size_t samples = program.logits ? planned.picked.size() : 0;
  if (result.values.size() != program.outputs.size() || result.outputs.size() < samples) {
    fail("step {} gave {} values and {} outputs, expected {} and {}", step, result.values.size(),
         result.outputs.size(), program.outputs.size(), samples);
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    keep(program.outputs[i].name, program.outputs[i].value, result.values[i]);
  }
  if (planned.step.return_logits) keep("logits", *program.logits, result.logits);
  for (size_t i = 0; i < samples; ++i) trace.results[planned.picked[i]] = {step, result.outputs[i]};
}

void sample(Executor& executor, const Scenario& scenario, const PlannedStep& planned) {
  std::vector<std::vector<uint32_t>> words;
  if (scenario.mask) {
    for (const Place place : planned.picked) words.push_back(scenario.mask(place));
  }
  executor.sample(std::vector<TokenMask>(words.begin(), words.end()));
}

}  // namespace

Token Scenario::token_at(Place place) const {
  // The table's first and last rows come up often, since its edges are where faults are.
  Random random = random_at(place, 0);
  const int kind = random.below(16);
  return kind == 0 ? 0 : kind == 1 ? vocabulary - 1 : random.below(vocabulary);
}

Trace play(Device& device, const Program& program, const Scenario& scenario,
           const Schedule& schedule, KvType kv_type, bool return_logits, bool compact_weights) {
  const auto load = [&](Limits limits, std::span<const int> pages, ModelMemory& memory) {
    limits.compact_weights = compact_weights;
    return memory.load(device, device.size(program, limits), pages);
  };
  return play(load, device.info().page_tokens, program, scenario, schedule, kv_type, return_logits);
}

Trace play(const Loader& load, int page_tokens, const Program& program, const Scenario& scenario,
           const Schedule& schedule, KvType kv_type, bool return_logits) {
  Planner plan(scenario, schedule, page_tokens);
  plan.limits.kv_type = kv_type;
  ModelMemory memory;
  const auto executor = load(plan.limits, plan.pages, memory);
  Trace trace;
  const auto steps = static_cast<int>(plan.steps.size());
  for (int i = 0; i <= steps; ++i) {
    if (i < steps) {
      plan.steps[i].step.return_logits = return_logits && program.logits;
      executor->submit(plan.steps[i].step);
    }
    if (i > 0) record(program, plan.steps[i - 1], i - 1, executor->wait(), trace);
    if (i < steps) sample(*executor, scenario, plan.steps[i]);
  }
  return trace;
}

Schedule split(const Schedule& schedule, int rows) {
  Schedule pieces;
  for (const auto& chunks : schedule) {
    for (const Chunk& chunk : chunks) {
      for (int first = 0; first < chunk.rows; first += rows) {
        const int count = std::min(rows, chunk.rows - first), after = chunk.rows - first - count;
        pieces.push_back({{.sequence = chunk.sequence,
                           .rows = count,
                           .picked = std::clamp(chunk.picked - after, 0, count),
                           .samples = chunk.samples && after == 0,
                           .last_sampled = chunk.last_sampled && first == 0}});
      }
    }
  }
  return pieces;
}

std::vector<Chunk> decodes(int first, int count) {
  std::vector<Chunk> chunks;
  for (int sequence = first; sequence < first + count; ++sequence) chunks.push_back({sequence, 1});
  return chunks;
}

}  // namespace lanner::suite
