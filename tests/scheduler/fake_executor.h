#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include <set>

#include "program/noise.h"
#include "scheduler/scheduler.h"

namespace lanner {

// A model whose state at a position is a hash of every token so far.
inline uint64_t next_state(uint64_t state, Token token) { return mix_bits(state + token + 1); }

inline Token fake_sample(uint64_t state, uint64_t seed, size_t biases, uint64_t penalized_tokens) {
  return static_cast<Token>(mix_bits(state + seed + 7 * biases + 1000 * penalized_tokens) % 3);
}

// The model's logits are NaN for a row with this token.
inline constexpr Token kPoison = 99;

inline float fake_score(uint64_t state, Token token) { return next_state(state, token) % 1000; }

// Runs that model over pages, so that a wrong page gives wrong tokens. It runs a step only when
// its result is asked for, and checks the executor's contract.
class FakeExecutor {
 public:
  explicit FakeExecutor(const SchedulerOptions& options)
      : options_(options), slots_(options.limits.sequences), states_(options.cache.state_slots) {
    for (const auto& group : options.cache.groups) {
      cells_.emplace_back(group.pages * options.cache.page_tokens);
    }
  }

  size_t in_flight() const { return steps_.size(); }

  void submit(const Step& step) {
    EXPECT_LE(std::ssize(step.tokens), options_.limits.rows);
    EXPECT_LE(std::ssize(step.outputs), options_.limits.outputs);
    steps_.push_back({&step, step.tokens, step.pages});
  }

  // No step in flight may have changed, or name a page that is released.
  void check_in_flight(const PagedCache& cache) const {
    for (const Submitted& submitted : steps_) {
      ASSERT_TRUE(submitted.step->tokens == submitted.tokens);
      ASSERT_TRUE(submitted.step->pages == submitted.pages);
      for (size_t g = 0; g < cells_.size(); ++g) {
        for (const PageId page : submitted.pages[g]) {
          ASSERT_TRUE(page == kNoPage || cache.pool(g).is_held(page));
        }
      }
    }
  }

  StepResult wait() {
    const Step& step = *steps_.front().step;
    steps_.pop_front();
    check_sharing(step);
    if (!states_.empty()) check_states(step);
    std::vector<uint64_t> states;
    for (const StepSequence& sequence : step.sequences) {
      EXPECT_EQ(sequence.first_row, std::ssize(states));
      forward(step, sequence, states);
    }
    std::vector<uint64_t> before;  // the tokens that each sequence's slot has counted
    for (const StepSequence& one : step.sequences) before.push_back(slots_[one.slot].counted);
    StepResult result;
    for (const StepOutput& output : step.outputs) {
      const uint64_t state = states[output.row];
      if (step.tokens[output.row] == kPoison) {
        result.outputs.push_back({kNoToken});
        continue;
      }
      if (output.score != kNoToken) {
        result.outputs.push_back({output.score, fake_score(state, output.score)});
        continue;
      }
      Slot& slot = slots_[step.sequences[output.sequence].slot];
      if (!output.history.empty()) before[output.sequence] = output.history.size();
      const uint64_t counted =
          output.sampling.has_penalties() ? before[output.sequence] + output.uncounted.size() : 0;
      if (!output.provisional) slot.counted = counted + 1;
      slot.last = fake_sample(state, output.sampling.seed, output.logit_bias.size(), counted);
      result.outputs.push_back({slot.last});
    }
    return result;
  }

 private:
  struct Submitted {
    const Step* step;
    std::vector<Token> tokens;
    std::vector<std::vector<int32_t>> pages;
  };
  struct Slot {
    Token last = 0;
    uint64_t counted = 0;
  };
  struct Cell {
    uint64_t previous, state;
  };

  Cell& cell(const Step& step, const StepSequence& sequence, size_t g, int position) {
    const int size = options_.cache.page_tokens;
    const PageId page = step.pages[g].at(sequence.first_page + position / size);
    return cells_[g].at(page * size + position % size);
  }

  // Windows must be at least 2, so that the state before the first row is in sight.
  void forward(const Step& step, const StepSequence& sequence, std::vector<uint64_t>& states) {
    const int first = sequence.position;
    uint64_t state = first == 0 ? 0 : cell(step, sequence, 0, first - 1).state;
    if (!states_.empty()) {
      ASSERT_EQ(first == 0, sequence.state == kNoState);
      ASSERT_TRUE(first == 0 || states_.at(sequence.state) == state) << "position " << first;
    }
    for (size_t g = 0; g < cells_.size(); ++g) {
      const int window = options_.cache.groups[g].window;
      uint64_t expected = state;
      for (int p = first - 1; p >= 0 && (window == 0 || p > first - window); --p) {
        const Cell& seen = cell(step, sequence, g, p);
        ASSERT_TRUE(seen.state == expected) << "position " << p << " of group " << g;
        expected = seen.previous;
      }
    }
    for (int row = 0; row < sequence.rows; ++row) {
      const Token given = step.tokens[sequence.first_row + row];
      const Cell written{
          state, next_state(state, given == kLastSampled ? slots_[sequence.slot].last : given)};
      for (size_t g = 0; g < cells_.size(); ++g) cell(step, sequence, g, first + row) = written;
      states.push_back(state = written.state);
      const int32_t save = states_.empty() ? kNoState : step.saves.at(sequence.first_row + row);
      if (save != kNoState) states_.at(save) = state;
    }
  }

  // A slot, or a page that is being written, belongs to one sequence of the step.
  void check_sharing(const Step& step) const {
    std::set<int> slots;
    for (const StepSequence& sequence : step.sequences) {
      ASSERT_TRUE(slots.insert(sequence.slot).second);
      const int size = options_.cache.page_tokens, last = sequence.position + sequence.rows - 1;
      for (const std::vector<int32_t>& pages : step.pages) {
        for (int index = sequence.position / size; index <= last / size; ++index) {
          ASSERT_EQ(std::ranges::count(pages, pages[sequence.first_page + index]), 1);
        }
      }
    }
  }

  static void check_states(const Step& step) {
    ASSERT_EQ(step.saves.size(), step.tokens.size());
    for (const StepSequence& sequence : step.sequences) {
      for (int row = 0; row < sequence.rows; ++row) {
        const int32_t save = step.saves[sequence.first_row + row];
        if (save == kNoState) continue;
        ASSERT_EQ(std::ranges::count(step.saves, save), 1);
        const bool in_place = save == sequence.state && row == sequence.rows - 1;
        ASSERT_EQ(std::ranges::count(step.sequences, save, &StepSequence::state), in_place);
      }
    }
  }

  SchedulerOptions options_;
  std::vector<std::vector<Cell>> cells_;
  std::vector<Slot> slots_;
  std::vector<uint64_t> states_;  // if the model is recurrent too
  std::deque<Submitted> steps_;
};

}  // namespace lanner
