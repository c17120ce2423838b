#include "measure/bench.h"

#include <algorithm>
#include <random>

#include "base/option_name.h"
#include "base/progress.h"
#include "engine/engine_parts.h"
#include "engine/load/work.h"
#include "engine/run/task_check.h"
#include "models/vision/tower.h"

namespace lanner {
namespace {

// The prompt gives one token, and each decode step another.
int64_t context_of(const BenchCase& bench) {
  return int64_t{bench.depth} + bench.prompt + bench.generate + 1;
}

void check_case(const BenchCase& bench) {
  if (bench.prompt < 1 || bench.batch < 1 || bench.repeat < 1) {
    fail("a benchmark's prompt, batch and repeat must be at least 1");
  }
  if (bench.generate < 0 || bench.depth < 0)
    fail("a benchmark's generate and depth cannot be negative");
  if (context_of(bench) > kMaxContext) fail("a sequence may have at most {} tokens", kMaxContext);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

struct Phase {
  double seconds = 0;
  int64_t steps = 0;
  std::vector<KernelProfile> profile;
};

// One batch of requests, which the loop is let through a phase at a time: their horizon holds them
// at the end of the depth, then at the end of the prompt. So each timing covers one kind of step.
class Trial {
 public:
  Trial(Engine& engine, const BenchCase& bench, bool profile)
      : parts_(engine.parts()), loop_(*parts_.loop), bench_(bench), profile_(profile) {}

  ~Trial() {
    for (const auto& job : jobs_) {
      job->mailbox.cancel();
      loop_.revisit(*job);
    }
  }

  void run(std::mt19937& fresh) {
    const Statistics before = loop_.statistics();
    for (int sequence = 0; sequence < bench_.batch; ++sequence) submit(sequence, fresh);
    prefill = run_to(bench_.depth + bench_.prompt);
    const bool all_began = loop_.statistics().output_tokens == before.output_tokens + bench_.batch;
    if (all_began && bench_.generate > 0) decode = run_to(kNoHorizon);
    for (const auto& job : jobs_) {
      if (job->mailbox.state() == Mailbox::State::Failed) job->mailbox.rethrow_failure();
    }
    if (!all_began || loop_.statistics().preemptions != before.preemptions) {
      fail("a batch of {} does not fit in {} of KV cache; use a smaller one, or shorter sequences",
           bench_.batch, format_bytes(parts_.plan.memory.kv_bytes));
    }
  }

  Phase prefill, decode;

 private:
  void submit(int sequence, std::mt19937& fresh) {
    Request request{.sampling = bench_.sampling, .max_tokens = bench_.generate + 1};
    request.ignore_eos = true;
    const std::vector<NamedAdapter>& adapters = parts_.options.adapters;
    if (!adapters.empty()) request.adapter = adapters[sequence % adapters.size()].name;
    SamplingOptions& sampling = request.sampling;
    sampling.temperature = sampling.temperature.value_or(0);
    sampling.top_k = sampling.top_k.value_or(0);
    sampling.top_p = sampling.top_p.value_or(1);
    sampling.min_p = sampling.min_p.value_or(0);
    sampling.repetition_penalty = sampling.repetition_penalty.value_or(1);

    // The untimed tokens are the same in each trial, so the prefix cache spares the later ones.
    std::mt19937 repeated(sequence);
    std::uniform_int_distribution<Token> any_token(0, parts_.plan.model.vocabulary_size - 1);
    for (int i = 0; i < bench_.depth + bench_.prompt; ++i) {
      request.prompt.push_back(any_token(i < bench_.depth ? repeated : fresh));
    }
    const auto& job = jobs_.emplace_back(parts_.job_maker->make(std::move(request)).front());
    job->horizon = job->generations[0].spec.resume_from = bench_.depth;
    job->generations[0].spec.fixed_draft = bench_.check;
    loop_.submit({&job, 1});
  }

  Phase run_to(int horizon) {
    Phase phase;
    Clock::time_point began;
    loop_.when_idle([&](Executor& executor, Clock::time_point) {
      if (profile_) executor.start_profile();
      for (const auto& job : jobs_) {
        job->horizon = horizon;
        loop_.revisit(*job);
      }
      phase.steps = -loop_.statistics().steps;
      began = Clock::now();
    });
    loop_.when_idle([&](Executor& executor, Clock::time_point ended) {
      phase.seconds = seconds_between(began, ended);
      phase.steps += loop_.statistics().steps;
      if (profile_) phase.profile = executor.finish_profile();
    });
    return phase;
  }

  Engine::Parts& parts_;
  Loop& loop_;
  const BenchCase& bench_;
  bool profile_;
  std::vector<std::shared_ptr<Job>> jobs_;
};

// A GPU prepares launches for each shape that it meets. A CPU only has pages to touch, and is slow.
BenchCase warm_up_for(BenchCase bench, const DeviceInfo& device) {
  if (device.host_memory) {
    bench.prompt = std::min(bench.prompt, 32);
    bench.generate = std::min(bench.generate, 4);
  }
  return bench;
}

double share(double rate, double ceiling) { return ceiling > 0 ? rate / ceiling : 0; }

}  // namespace

EngineOptions options_for_bench(EngineOptions options, std::span<const BenchCase> cases) {
  int context = 0, batch = 0, check = 0;
  for (const BenchCase& bench : cases) {
    check_case(bench);
    context = std::max(context, static_cast<int>(context_of(bench)));
    batch = std::max(batch, bench.batch);
    check = std::max(check, bench.check.value_or(0));
  }
  // A head guesses past the last step's draft, in case that is accepted.
  if (options.draft != kNoDraft && options.draft != kNgramDraft) context += check;
  // Guesses that are only to be checked may be any, and ngram's cost nothing.
  if (check > 0 && options.draft == kNoDraft) options.draft = kNgramDraft;
  if (check > 0) options.draft_tokens = std::max(options.draft_tokens, check);
  if (options.context == 0) options.context = context;
  if (options.max_batch == 0) options.max_batch = batch;
  options.workload = Workload::Single;
  return options;
}

Ceilings measure_ceilings(Engine& engine) {
  return engine.parts().plan.placement.measure_ceilings();
}

TowerResult time_tower(Engine& engine, ImageSize size, int repeat, bool profile) {
  const Tower* tower = engine.model().tower.get();
  if (!tower) fail("there is no tower to time: {}", engine.model().why_no_tower);
  Image noise(size);
  std::ranges::generate(noise.pixels, std::minstd_rand());
  const ImageLayout layout = tower->lay_out(size);
  const TiledImage image{.tiles = tower->cut_into_tiles(std::move(noise), layout)};

  TowerResult result{.rows = layout.rows()};
  Loop& loop = *engine.parts().loop;
  loop.when_idle([&](Executor&, Clock::time_point) {
    ImageEncoder& encoder = *loop.encoder();
    if (!encoder.has_own_thread()) encoder.encode(image);  // a GPU loads its kernels
    std::vector<double> seconds;
    for (int i = 0; i < repeat; ++i) {
      const Clock::time_point began = Clock::now();
      encoder.encode(image);
      seconds.push_back(seconds_between(began, Clock::now()));
    }
    result.seconds = median(seconds);
    if (!profile) return;
    encoder.executor().start_profile();
    encoder.encode(image);
    result.profile = encoder.executor().finish_profile();
  });
  return result;
}

BenchResult run_bench(Engine& engine, const BenchCase& bench, const Ceilings& ceilings) {
  require_task(engine.model(), Task::Generate);
  check_case(bench);
  const Limits& limits = engine.memory().limits;
  if (context_of(bench) > limits.context) {
    fail("the benchmark needs a context of {}, and {} is {}", context_of(bench),
         option_name("context"), limits.context);
  }
  if (bench.batch > limits.sequences) {
    fail("{} is more than {}", option_setting("batch", bench.batch),
         option_setting("max_batch", limits.sequences));
  }

  const int rows = bench.batch * (1 + bench.check.value_or(0));
  const auto require_room = [&](int available, std::string_view what) {
    if (rows <= available) return;
    fail("{} with {} needs {} {}, and a step has {}; raise {}",
         option_setting("batch", bench.batch), option_setting("check", bench.check.value_or(0)),
         rows, what, available, option_name("max_batch"));
  };
  require_room(limits.outputs, "rows of logits");
  if (limits.state_slots > 0) require_room(limits.state_slots, "recurrent states");

  const Statistics before = engine.statistics();
  std::mt19937 fresh(bench.batch);  // a seed that no sequence's depth has
  Trial(engine, warm_up_for(bench, engine.device()), false).run(fresh);
  std::vector<double> prefill_seconds, decode_seconds;
  for (int i = 0; i < bench.repeat; ++i) {
    Trial trial(engine, bench, false);
    trial.run(fresh);
    prefill_seconds.push_back(trial.prefill.seconds);
    const double scale =
        bench.check && bench.generate > 0 ? 1.0 * bench.generate / trial.decode.steps : 1;
    decode_seconds.push_back(trial.decode.seconds * scale);
  }

  BenchResult result;
  const Statistics after = engine.statistics();
  result.acceptance = share(after.accepted_tokens - before.accepted_tokens,
                            after.drafted_tokens - before.drafted_tokens);
  const Program& program = engine.model().program;
  const double prompts_per_s = bench.batch / median(prefill_seconds);
  result.prefill_tokens_per_s = prompts_per_s * bench.prompt;
  result.compute_share =
      share(prompts_per_s * prefill_operations(program, bench.depth, bench.prompt),
            ceilings.operations_per_second);
  if (bench.generate > 0) {
    const double steps_per_s = bench.generate / median(decode_seconds);
    const int middle = bench.depth + bench.prompt + bench.generate / 2;
    result.decode_tokens_per_s = steps_per_s * bench.batch;
    result.bandwidth_share =
        share(steps_per_s * decode_bytes(program, limits.kv_type, bench.batch, middle),
              ceilings.bytes_per_second);
  }
  if (bench.profile) {
    Trial trial(engine, bench, true);
    trial.run(fresh);
    result.prefill_profile = std::move(trial.prefill.profile);
    result.decode_profile = std::move(trial.decode.profile);
  }
  return result;
}

}  // namespace lanner
