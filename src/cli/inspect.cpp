#include <map>

#include "base/json.h"
#include "base/progress.h"
#include "cli/options.h"
#include "cli/output.h"
#include "engine/engine.h"
#include "engine/load/format_totals.h"
#include "engine/load/tensor_parallel.h"

namespace lanner {
namespace {

struct WeightSummary {
  int64_t parameters = 0;
  std::map<std::string, FormatTotals> by_format;
};

WeightSummary summarize(const ModelPlan& plan) {
  WeightSummary summary{.by_format = total_by_format(plan.model.program, *plan.placement.device,
                                                     plan.memory.limits.compact_weights)};
  for (const auto& [name, totals] : summary.by_format) summary.parameters += totals.parameters;
  return summary;
}

Json describe_split(const ModelPlan& plan) {
  if (!plan.placement.offloaded) return nullptr;
  const Offload& offload = plan.placement.offloaded->offload();
  const HostShare& host = *plan.memory.host;
  return {{"expert_layers", offload.expert_layers},
          {"trailing_layers", offload.trailing_layers.value_or(0)},
          {"streams_experts", offload.streamed_rows > 0},
          {"head", offload.trailing_layers.has_value()},
          {"weight_bytes", host.footprint.weight_bytes},
          {"scratch_bytes", host.footprint.scratch_bytes()},
          {"kv_bytes", host.kv_bytes},
          {"free_bytes", host.free_bytes}};
}

std::string tabulate_split(const ModelPlan& plan) {
  if (!plan.placement.offloaded) return "";
  const HostShare& host = *plan.memory.host;
  const Offload& offload = plan.placement.offloaded->offload();
  const char* streamed = offload.streamed_rows > 0 ? ", which long prompts stream to the GPU" : "";
  return '\n' + format_table({{"on the CPU", describe(plan.model.program, offload) + streamed},
                              {"free memory", format_bytes(host.free_bytes)},
                              {"weights", format_bytes(host.footprint.weight_bytes)},
                              {"scratch", format_bytes(host.footprint.scratch_bytes())},
                              {"KV cache", format_bytes(host.kv_bytes)}},
                             2);
}

Json describe_tower(const ModelPlan& plan) {
  if (!plan.tower) return nullptr;
  return {{"device", plan.tower->device_name}, {"bytes", plan.tower->bytes}};
}

Json describe(const ModelPlan& plan, const WeightSummary& weights) {
  Json formats = Json::object();
  for (const auto& [name, totals] : weights.by_format) {
    formats[name] = {{"parameters", totals.parameters},
                     {"bytes", totals.bytes},
                     {"device_bytes", totals.device_bytes}};
  }
  const MemoryPlan& memory = plan.memory;
  return {{"family", plan.model.family},
          {"task", task_name(plan.model.task)},
          {"parameters", weights.parameters},
          {"vocabulary_size", plan.model.vocabulary_size},
          {"context_length", plan.model.context_length},
          {"formats", formats},
          {"draft_head", plan.model.head ? Json(plan.model.head->name) : Json()},
          {"device", plan.placement.info().name},
          {"on_cpu", describe_split(plan)},
          {"vision", describe_tower(plan)},
          {"memory",
           {{"weight_bytes", memory.footprint.weight_bytes},
            {"scratch_bytes", memory.footprint.scratch_bytes()},
            {"kv_bytes", memory.kv_bytes},
            {"free_bytes", memory.free_bytes},
            {"kv_type", kv_type_name(memory.limits.kv_type)},
            {"page_tokens", memory.page_tokens},
            {"pages", memory.pages},
            {"state_slots", memory.limits.state_slots},
            {"state_bytes", memory.footprint.state_bytes},
            {"context", memory.limits.context},
            {"max_batch", memory.limits.sequences},
            {"prefill_chunk", memory.limits.rows}}}};
}

std::string count_of(int64_t parameters) {
  const auto count = static_cast<double>(parameters);
  if (count >= 1e9) return str("{:.2f} billion", count / 1e9);
  return count >= 1e6 ? str("{:.1f} million", count / 1e6) : std::to_string(parameters);
}

std::string tabulate(const ModelPlan& plan, const WeightSummary& weights) {
  const MemoryPlan& memory = plan.memory;
  const DeviceInfo device = plan.placement.info();
  std::string formats;
  for (const auto& [name, totals] : weights.by_format) {
    formats += str("{}{} {} ({} on the device)", formats.empty() ? "" : ", ", name,
                   format_bytes(totals.bytes), format_bytes(totals.device_bytes));
  }
  const std::string states =
      memory.limits.state_slots == 0
          ? ""
          : str("; with {} recurrent states of {}", memory.limits.state_slots,
                format_bytes(memory.footprint.state_bytes));
  return format_table(
      {{"family", plan.model.family},
       {"task", task_name(plan.model.task)},
       {"parameters", count_of(weights.parameters)},
       {"vocabulary", str("{} tokens", plan.model.vocabulary_size)},
       {"made for", str("{} tokens of context", plan.model.context_length)},
       {"draft head", plan.model.head ? plan.model.head->name : "none"},
       {"formats", formats},
       {"images", plan.tower ? str("a tower of {} on {}", format_bytes(plan.tower->bytes),
                                   plan.tower->device_name)
                             : "no"},
       {},
       {"device", str("{}: {}", device.name, device.description)},
       {"free memory", format_bytes(memory.free_bytes)},
       {"weights", format_bytes(memory.footprint.weight_bytes)},
       {"scratch", format_bytes(memory.footprint.scratch_bytes())},
       {"KV cache", str("{} of {} when serving{}{}", format_bytes(memory.kv_bytes),
                        kv_type_name(memory.limits.kv_type),
                        device.host_memory ? ", taken as it is used" : "", states)},
       {"context", str("{} tokens{}", memory.limits.context,
                       memory.context_was_cut ? ", cut to what fits" : "")},
       {"batch",
        str("{} sequences, {} tokens a step", memory.limits.sequences, memory.limits.rows)}},
      2);
}

Json describe(const RankShare& share) {
  return {{"layer_weight_bytes", share.layer_weight_bytes},
          {"other_weight_bytes", share.other_weight_bytes},
          {"kv_values_per_token", share.kv_values},
          {"sums_per_step", share.sums},
          {"summed_bytes_per_token", share.summed_bytes}};
}

std::string tabulate(const std::vector<RankShare>& shares) {
  if (shares.empty()) return "";
  std::vector<TableRow> rows = {{"rank", "layers", "embeddings and head", "KV values a token"}};
  for (const RankShare& share : shares) {
    rows.push_back({std::to_string(rows.size() - 1), format_bytes(share.layer_weight_bytes),
                    format_bytes(share.other_weight_bytes), std::to_string(share.kv_values)});
  }
  return str("\n{}\nThe memory above is one rank's. A step has {} sums, of {} a token in all.\n",
             format_table(rows, 1), shares[0].sums, format_bytes(shares[0].summed_bytes));
}

class Inspect final : public Command {
 public:
  Inspect()
      : Command(
            "inspect", "Show a model's family and formats, and its memory plan on this machine",
            {"lanner inspect model.gguf", "lanner inspect model/ --quantize q8_0 --context 8192",
             "lanner inspect model.gguf --program"}) {
    add({
        model_argument(engine_options_.model),
        {"--program", "", "Also print the fused program", flag(with_program_)},
        json_flag(json_),
    });
    add(loading_options(engine_options_, Adapters::Many));
  }

  void run() override {
    const ModelPlan plan = plan_model(engine_options_);
    const WeightSummary weights = summarize(plan);
    const std::vector<RankShare> shares = rank_shares(plan.placement);
    const std::string program = with_program_ ? plan.placement.print(plan.model.program) : "";
    if (json_) {
      Json result = describe(plan, weights);
      for (const RankShare& share : shares) result["ranks"].push_back(describe(share));
      if (with_program_) result["program"] = program;
      print_json(result);
    } else {
      print(tabulate(plan, weights) + tabulate(shares) + tabulate_split(plan) +
            (with_program_ ? '\n' + printable(program) : ""));
    }
  }

 private:
  EngineOptions engine_options_;
  bool with_program_ = false, json_ = false;
};

}  // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

}  // namespace lanner
