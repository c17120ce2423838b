#include "measure/bench.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/load/tensor_parallel.h"
#include "engine/run/task_check.h"
#include "hub/hub.h"

namespace lanner {
namespace {

constexpr int kMaxRepeats = 1000, kMaxBenchImageSide = 8192;
constexpr int kMaxBenchTokens = 1 << 24;

// A list of integers, separated by commas.
OptionValue integers(std::vector<int>& target, int min, int max) {
  const auto read = [&target, min, max](const RequestField& list) {
    target.clear();
    std::istringstream items(list.string() + ',');
    for (std::string item; std::getline(items >> std::ws, item, ',');) {
      read_word(integer(target.emplace_back(), min, max), list.name(), item);
    }
  };
  return {FieldType::String, read, target.empty() ? "" : std::to_string(target[0])};
}

std::string percent(double share) { return str("{:.0f}%", 100 * share); }

// A kernel's ceiling is whichever of memory and arithmetic would take longer.
std::string tabulate_kernels(const std::string& phase, std::vector<KernelProfile> kernels,
                             const Ceilings& ceilings) {
  std::ranges::sort(kernels, std::greater(), &KernelProfile::seconds);
  double total_seconds = 0;
  for (const KernelProfile& kernel : kernels) total_seconds += kernel.seconds;

  std::vector<TableRow> rows = {{phase + " kernel", "calls", "ms", "of time", "us/call", "MB",
                                 "GB/s", "Gop", "Gop/s", "of ceiling", "bound by"}};
  for (const KernelProfile& kernel : kernels) {
    if (kernel.calls == 0 || kernel.seconds <= 0) continue;
    const double bytes_rate = kernel.bytes / kernel.seconds;
    const double operations_rate = kernel.operations / kernel.seconds;
    const double memory = bytes_rate / ceilings.bytes_per_second;
    const double compute = operations_rate / ceilings.operations_per_second;
    rows.push_back({kernel.name, std::to_string(kernel.calls), str("{:.2f}", kernel.seconds * 1e3),
                    percent(kernel.seconds / total_seconds),
                    str("{:.1f}", kernel.seconds * 1e6 / static_cast<double>(kernel.calls)),
                    str("{:.1f}", kernel.bytes / 1e6), str("{:.1f}", bytes_rate / 1e9),
                    str("{:.2f}", kernel.operations / 1e9), str("{:.0f}", operations_rate / 1e9),
                    percent(std::max(memory, compute)), memory >= compute ? "memory" : "compute"});
  }
  return rows.size() > 1 ? '\n' + format_table(rows, 1) : "";
}

void print_profile(const BenchCase& bench, const BenchResult& result, const Ceilings& ceilings) {
  const std::string tables = tabulate_kernels("prefill", result.prefill_profile, ceilings) +
                             tabulate_kernels("decode", result.decode_profile, ceilings);
  if (tables.empty()) return log_warning("this device does not time its kernels");
  print(str("\nprofile of prompt {}, generate {}, depth {}, batch {}{}\n", bench.prompt,
            bench.generate, bench.depth, bench.batch, tables),
        stderr);
}

// Columns have fixed widths, so that each row can appear as soon as it is measured.
std::string table_line(const TableRow& cells, bool drafts) {
  return str("{:>6} {:>9} {:>7} {:>6} {:>14} {:>11} {:>13} {:>13}{}\n", cells[0], cells[1],
             cells[2], cells[3], cells[4], cells[5], cells[6], cells[7],
             drafts ? str(" {:>6} {:>9}", cells[8], cells[9]) : "");
}

TableRow table_row(const BenchCase& bench, const BenchResult& result) {
  return {std::to_string(bench.prompt),
          std::to_string(bench.generate),
          std::to_string(bench.depth),
          std::to_string(bench.batch),
          str("{:.1f}", result.prefill_tokens_per_s),
          percent(result.compute_share),
          bench.generate > 0 ? str("{:.1f}", result.decode_tokens_per_s) : "-",
          bench.generate > 0 ? percent(result.bandwidth_share) : "-",
          bench.check ? std::to_string(*bench.check) : "-",
          percent(result.acceptance)};
}

Json describe(const BenchCase& bench, const BenchResult& result) {
  return {{"prompt", bench.prompt},
          {"generate", bench.generate},
          {"depth", bench.depth},
          {"batch", bench.batch},
          {"check", bench.check ? Json(*bench.check) : Json()},
          {"acceptance", result.acceptance},
          {"prefill_tokens_per_s", result.prefill_tokens_per_s},
          {"decode_tokens_per_s", result.decode_tokens_per_s},
          {"bandwidth_share", result.bandwidth_share},
          {"compute_share", result.compute_share}};
}

class Bench final : public Command {
 public:
  Bench()
      : Command("bench", "Time prefill and decode, beside the device's ceilings",
                {"lanner bench model.gguf",
                 "lanner bench model.gguf --prompt 256 --batch 1,8,64 --json",
                 "lanner bench model.gguf --prompt 4 --depth 0,8192 --profile",
                 "lanner bench model.gguf --batch 64 --lora a=first --lora b=second"}) {
    add({
        model_argument(engine_options_.model),
        {"--prompt", "N,...", "Tokens of each prompt", integers(prompts_, 1, kMaxBenchTokens)},
        {"--generate", "N,...", "Tokens to decode after it",
         integers(generates_, 0, kMaxBenchTokens)},
        {"--depth", "N,...", "Tokens already cached before it",
         integers(depths_, 0, kMaxBenchTokens)},
        {"--batch", "N,...", "Sequences at once", integers(batches_, 1, kMaxBatch)},
        {"--repeat", "N,...", "Runs to take the median of", integers(repeats_, 1, kMaxRepeats)},
        {"--check", "N,...", "Time decode steps that each check N draft tokens; 0 for plain ones",
         integers(checks_, 0, kMaxDraftTokens)},
        {"--image-side", "N", "Time only the vision tower, on a square image of N pixels a side",
         integer(image_side_, 1, kMaxBenchImageSide)},
        {"--profile", "", "Also time each kernel, on standard error", flag(shared_.profile)},
        json_flag(json_),
    });
    add(sampling_options(request_));
    add(loading_options(engine_options_, Adapters::Many));
  }

  void run() override {
    if (image_side_ == 0) skip_unnamed_tower(engine_options_);
    if (follow_rank_0(engine_options_)) return;
    const std::vector<BenchCase> cases = combinations();
    const EngineOptions options = options_for_bench(engine_options_, cases);
    // Checked first, or an encoder would be refused for its short context and not for its task.
    require_task(build_model(ModelFiles(locate_model(options.model))), Task::Generate);
    Engine engine(options);
    const Ceilings ceilings = measure_ceilings(engine);
    log_info(str("ceilings of {}: {:.1f} GB/s, {:.0f} Gop/s", engine.device().description,
                 ceilings.bytes_per_second / 1e9, ceilings.operations_per_second / 1e9));

    if (image_side_ > 0) return bench_tower(engine, ceilings);
    const bool drafts = engine.memory().draft_tokens > 0;
    // Printed with the first row, so that a case that is refused leaves standard output empty.
    std::string heading =
        table_line({"prompt", "generate", "depth", "batch", "prefill tok/s", "of compute",
                    "decode tok/s", "of bandwidth", "check", "accepted"},
                   drafts);
    Json results = Json::array();
    for (const BenchCase& bench : cases) {
      const BenchResult result = run_bench(engine, bench, ceilings);
      results.push_back(describe(bench, result));
      if (!json_) print(std::exchange(heading, "") + table_line(table_row(bench, result), drafts));
      if (bench.profile) print_profile(bench, result, ceilings);
    }
    if (json_) print_json(results);
  }

 private:
  void bench_tower(Engine& engine, const Ceilings& ceilings) const {
    const TowerResult result =
        time_tower(engine, {image_side_, image_side_}, repeats_.front(), shared_.profile);
    json_ ? print_json({{"image_tokens", result.rows}, {"tower_seconds", result.seconds}})
          : print(str("{} image tokens in {:.1f} ms\n", result.rows, result.seconds * 1e3));
    print(tabulate_kernels("tower", result.profile, ceilings), stderr);
  }

  std::vector<BenchCase> combinations() const {
    std::vector<BenchCase> cases = {shared_};
    cases[0].sampling = request_.sampling;
    const auto vary = [&](auto BenchCase::* field, const std::vector<int>& values) {
      for (BenchCase bench : std::exchange(cases, {})) {
        for (const int value : values) {
          bench.*field = value;
          cases.push_back(bench);
        }
      }
    };
    vary(&BenchCase::prompt, prompts_);
    vary(&BenchCase::generate, generates_);
    vary(&BenchCase::depth, depths_);
    vary(&BenchCase::batch, batches_);
    vary(&BenchCase::repeat, repeats_);
    if (!checks_.empty()) vary(&BenchCase::check, checks_);
    return cases;
  }

  // Random weights repeat themselves, which would make any drafter look good.
  EngineOptions engine_options_{.draft = std::string(kNoDraft)};
  BenchCase shared_;
  Request request_{.sampling = shared_.sampling};
  std::vector<int> prompts_{shared_.prompt}, generates_{shared_.generate}, depths_{shared_.depth},
      batches_{shared_.batch}, repeats_{shared_.repeat}, checks_;
  int image_side_ = 0;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace lanner
