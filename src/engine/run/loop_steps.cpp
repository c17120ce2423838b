// How the Loop runs a step: drafts, masks, the device, and the results.

#include <algorithm>
#include <utility>

#include "engine/request.h"
#include "engine/run/loop.h"

namespace lanner {
namespace {

// Null once the sequence has been removed.
Generation* generation_of(const Sequence& sequence) {
  return sequence.removed ? nullptr : static_cast<Generation*>(sequence.owner);
}

void note_queue_times(const Scheduler& scheduler) {
  for (const auto& sequence : scheduler.batch()) {
    if (sequence->removed || sequence->generated() > 0) continue;
    Job& job = *generation_of(*sequence)->job;
    if (job.seconds_queued == 0) job.seconds_queued = seconds_between(job.submitted, Clock::now());
  }
}

// The loop recovers from std::bad_alloc, but an executor that has thrown it is in no known state.
template <class Call>
decltype(auto) on_device(const Call& call) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    fail("memory ran out during a step");
  }
}

}  // namespace

void LatencyHistogram::add(double seconds) {
  ++counts[std::ranges::lower_bound(kBoundsSeconds, seconds) - kBoundsSeconds.begin()];
  sum_seconds += seconds;
}

// Starts the next step before it reads the last one's tokens, so that the device never waits for
// the host. False if there was nothing to do.
bool Loop::advance() {
  feed_images();
  restore_prefixes();
  if (speculator_) speculate();
  prepare_masks();
  ended_.clear();
  scores_.recall();
  const bool had_step = steps_in_flight_ > 0;
  const Step* step = scheduler_.plan();
  if (!step && !had_step) return feed_images();  // for a sequence that has just started
  if (step) {
    note_queue_times(scheduler_);
    start_step(*step);
    const std::lock_guard lock(mutex_);
    refresh_statistics();
  }
  // A mask depends on the token before it, so a step with masks samples after the last has ended.
  const bool masked = step && std::ranges::any_of(step->outputs, [&](const StepOutput& output) {
                        return masked_generation(output) != nullptr;
                      });
  if (step && !masked) sample({});
  if (had_step) is_guessing_ ? collect_guesses() : complete_step();
  if (masked) sample_with_masks(*step);
  if (step && !options_.overlap) complete_step();
  if (options_.keeper)
    options_.keeper->save_beside_steps(scheduler_, steps_in_flight_ > 0 ? step : nullptr);
  return true;
}

// A stored prefix comes back just before its sequence can start. Any sooner, and the sequences
// ahead of it would take its pages.
void Loop::restore_prefixes() {
  constexpr int kMostPassedOver = 4;
  int free_slots = scheduler_.limits().sequences - scheduler_.running();
  int promised_pages = 0, passed_over = 0;
  std::erase_if(restorable_, [&](const std::shared_ptr<Job>& job) {
    using enum Scheduler::Adoption;
    const Sequence* const sequence = job->generations.front().sequence;
    const auto judge = [&] {
      return scheduler_.judge_adoption(*sequence, job->stored.pages, job->stored.places,
                                       promised_pages);
    };
    if (sequence && sequence->cached_tokens < 0) {
      if (free_slots <= 0 || passed_over == kMostPassedOver) return false;
      // The step in flight may be using the state slots that it would get.
      if (judge() == Possible && steps_in_flight_ > 0) complete_step();
      const Scheduler::Adoption adoption = judge();
      passed_over += adoption == LacksRoom;
      if (adoption == LacksRoom) return false;
      if (adoption == Possible) {
        options_.keeper->restore(scheduler_, *sequence, job->stored);
        promised_pages += sequence->known() / scheduler_.cache().page_tokens() + 1;
        --free_slots;
      }
    }
    job->stored = {};
    return true;
  });
}

// A step that checks drafts is planned with the tokens before them known, so the step in flight
// must end first. A head's guesses are queued behind it, and keep the device busy meanwhile:
//
//   device:  check n, accept   | guess n + 1            | check n + 1, accept | guess n + 2
//   host:    queue guess n + 1 | read n, queue the check | read the guesses, queue guess n + 2
void Loop::speculate() {
  if (steps_in_flight_ > 0) {
    if (speculator_->choose(scheduler_).empty() && !scheduler_.checks_drafts()) return;
    start_guesses();
    complete_step();
  }
  speculator_->choose(scheduler_);
  if (!is_guessing_) start_guesses();
  // Where the host computes, nothing is lost by waiting, and a grammar may then spare it rows.
  if (is_guessing_ && (!options_.overlap || speculator_->guesses_on_host())) collect_guesses();
  for (const DraftOrder& order : speculator_->draft()) generation_of(*order.sequence)->trim_draft();
}

void Loop::start_guesses() {
  const Step* step = speculator_->plan_guesses(scheduler_);
  if (!step) return;
  start_step(*step);
  sample({});
  is_guessing_ = true;
}

void Loop::collect_guesses() {
  is_guessing_ = false;
  speculator_->collect_guesses(wait());
  for (const auto& sequence : scheduler_.batch()) {
    if (Generation* generation = generation_of(*sequence)) generation->trim_draft();
  }
}

// Gets the masks of the sequences whose tokens are all known. Those that must wait longer for
// their masks sit out the next step. A draft that is still on the device gets them during that
// step.
void Loop::prepare_masks() {
  const auto for_each_resting = [&](const auto& action) {
    for (const auto& sequence : scheduler_.batch()) {
      Generation* generation = sequence->steps_in_flight == 0 ? generation_of(*sequence) : nullptr;
      if (generation && generation->constraint) action(*generation, *sequence);
    }
  };
  for_each_resting([&](Generation& generation, Sequence& sequence) {
    if (generation.constraint->is_slow()) sequence.draft.clear();
    if (!sequence.awaits_guesses()) order_masks(generation);
  });
  collect_masks();
  for_each_resting([&](const Generation& generation, Sequence& sequence) {
    if (sequence.awaits_guesses()) return;
    sequence.awaits_mask = !generation.constraint->covers(sequence.draft);
    if (sequence.awaits_mask) sequence.draft.clear();
  });
}

// Null unless the output is a sample that may need a mask.
Generation* Loop::masked_generation(const StepOutput& output) const {
  Generation* generation = generation_of(scheduler_.sequence_of(output));
  return generation && output.score == kNoToken && generation->needs_masks() ? generation : nullptr;
}

// The masks that follow from the last step's tokens are computed while the device runs this one.
void Loop::sample_with_masks(const Step& step) {
  for (const StepOutput& output : step.outputs) {
    Generation* generation = masked_generation(output);
    if (generation && generation->constraint) order_masks(*generation);
  }
  collect_masks();

  masks_.assign(step.outputs.size(), {});
  const Generation* previous = nullptr;
  for (int i = 0, row = 0; i < std::ssize(masks_); ++i) {
    const Generation* generation = masked_generation(step.outputs[i]);
    row = std::exchange(previous, generation) == generation ? row + 1 : 0;
    if (!generation) continue;
    Sequence& sequence = *generation->sequence;
    const std::optional<Constraint>& constraint = generation->constraint;
    if (constraint && !constraint->covers(sequence.draft)) {
      scheduler_.retract(sequence);
    } else if (row <= std::ssize(sequence.draft)) {  // the grammar may have ended the draft
      masks_[i] = generation->mask(row);
    }
    // A slow grammar's next step is not planned until its mask is ready.
    sequence.awaits_mask = constraint && (constraint->is_slow() || constraint->is_busy());
  }
  sample(masks_);
}

void Loop::order_masks(Generation& generation) {
  Constraint& constraint = *generation.constraint;
  const std::vector<Token>& draft = generation.sequence->draft;
  if (constraint.is_busy() || constraint.covers(draft)) return;
  const bool is_awaited = !constraint.is_slow();
  try {
    if (is_awaited) awaited_masks_.push_back(&generation);
    constraint.begin(draft);
    mask_workers_.add({generation.job->shared_from_this(), &generation, is_awaited});
  } catch (const std::exception&) {
    const std::lock_guard lock(mutex_);
    fail_job(*generation.job);
  }
}

void Loop::collect_masks() {
  const std::list<MaskWorkers::Order> finished = mask_workers_.collect();
  for (const MaskWorkers::Order& order : finished) {
    Sequence* sequence = order.generation->sequence;
    if (!sequence) continue;
    if (order.job->mailbox.state() != Mailbox::State::Open) {
      const std::lock_guard lock(mutex_);
      abandon(*order.job);
      continue;
    }
    try {
      std::vector<Token>& draft = sequence->draft;
      draft.erase(std::ranges::mismatch(draft, order.generation->constraint->end()).in1,
                  draft.end());
      sequence->awaits_mask = false;
      order.job->request->count_grammar_bytes();
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex_);
      fail_job(*order.job);
    }
  }
  for (Generation* generation : awaited_masks_) {
    if (generation->constraint->is_busy()) generation->constraint->mark_late();
  }
  awaited_masks_.clear();
}

// Fails the job with the exception being handled. It needs the mutex.
void Loop::fail_job(Job& job) {
  job.mailbox.fail(std::current_exception());
  abandon(job);
  refresh_statistics();
}

void Loop::start_step(const Step& step) {
  if (steps_in_flight_ == 0) step_began_ = Clock::now();
  on_device([&] { executor_->submit(step); });
  is_unsampled_ = true;
}

void Loop::sample(std::span<const TokenMask> masks) {
  on_device([&] { executor_->sample(masks); });
  is_unsampled_ = false;
  ++steps_in_flight_;
}

const StepResult& Loop::wait() {
  --steps_in_flight_;
  return on_device([&]() -> const StepResult& { return executor_->wait(); });
}

void Loop::complete_step() {
  const StepResult& result = wait();
  step_ended_ = Clock::now();
  const auto took = step_ended_ - std::exchange(step_began_, step_ended_);
  const std::span<const Outcome> outcomes = scheduler_.complete(result);
  // A device that works on the host's time would never end a large step soon enough.
  if (options_.overlap)
    scheduler_.pace(std::chrono::duration_cast<std::chrono::microseconds>(took));
  const std::lock_guard lock(mutex_);
  for (const Outcome& outcome : outcomes) {
    Generation* generation = generation_of(*outcome.sequence);
    if (!generation) continue;
    bool has_ended = false;
    try {
      has_ended = deliver(*generation, outcome, result);
    } catch (const std::exception&) {
      fail_job(*generation->job);
    }
    if (has_ended) end(*generation);
  }
  ++statistics_.steps;
  refresh_statistics();
}

// True if the generation has ended.
bool Loop::deliver(Generation& generation, const Outcome& outcome, const StepResult& result) {
  switch (outcome.kind) {
    case Outcome::Kind::Scored: {
      const OutputResult& output = result.outputs[outcome.output];
      ScoredToken token{.token = output.token, .logprob = output.logprob, .top = output.top};
      if (outcome.sequence->spec.prompt_logits) {
        const size_t width = result.logits.size() / result.outputs.size();
        const auto row = std::span(result.logits).subspan(outcome.output * width, width);
        token.logits.assign(row.begin(), row.end());
      }
      scores_.record(generation, token);
      generation.add_scored(std::move(token));
      return false;
    }
    case Outcome::Kind::Sampled:
      if (generation.generated() == 0) count_prompt(generation);
      count_token(generation, outcome);
      return generation.add_token(result.outputs[outcome.output]);
    case Outcome::Kind::Prefilled:
      count_prompt(generation);
      generation.finish(FinishReason::Length);
      return true;
    case Outcome::Kind::Pooled:
      count_prompt(generation);
      generation.finish_pooled(result.values[0], outcome.output);
      return true;
    case Outcome::Kind::Failed: break;
  }
  if (result.outputs[outcome.output].token == kNoMemoryToSample) throw std::bad_alloc();
  fail<ModelFailure>(
      "the model's logits are not finite (NaN or infinity); its weights may be damaged");
}

void Loop::count_prompt(Generation& generation) {
  const Sequence& sequence = *generation.sequence;
  if (!sequence.spec.is_leader) return;
  Job& job = *generation.job;
  job.cached_tokens = sequence.cached_tokens;
  job.seconds_to_first_token = seconds_between(job.submitted, step_ended_);
  statistics_.prompt_tokens += sequence.prompt_tokens;
  statistics_.cached_tokens += sequence.cached_tokens;
  statistics_.first_token.add(job.seconds_to_first_token);
}

void Loop::count_token(Generation& generation, const Outcome& outcome) {
  ++statistics_.output_tokens;
  statistics_.drafts += outcome.drafted > 0;
  statistics_.drafted_tokens += outcome.drafted;
  statistics_.accepted_tokens += outcome.accepted;
  if (generation.generated() > 0) {
    statistics_.between_tokens.add(seconds_between(generation.last_token_time, step_ended_));
  }
  generation.last_token_time = step_ended_;
  Job& job = *generation.job;
  job.drafted_tokens += outcome.drafted;
  job.accepted_tokens += outcome.accepted;
  job.seconds_to_last_token.store(seconds_between(job.submitted, step_ended_),
                                  std::memory_order_relaxed);
}

}  // namespace lanner
