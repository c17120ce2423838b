#include "backends/common/host_executor.h"

#include <algorithm>
#include <cassert>

#include "backends/common/step_tables.h"

namespace lanner {

int table_row(const Embed& op, const Step& step, const RowInfo& row) {
  switch (op.by) {
    case Embed::By::Token: return row.token;
    case Embed::By::Position: return row.position;
    case Embed::By::Type: return token_type(step, row.row);
  }
  __builtin_unreachable();
}

int end_key(const Attend& op, const Step& step, const RowInfo& row) {
  const StepSequence& sequence = step.sequences[row.sequence];
  if (!op.causal) {
    const int end = sequence.position + sequence.rows;
    return op.window == 0 ? end : std::min(end, row.position + op.window);
  }
  return std::max(row.position + 1, op.sees_spans ? details_of(step, row).span_end : 0);
}

void splice_row(const Splice& op, const Step& step, const RowInfo& row, const float* in,
                float* out) {
  const int64_t floats = details_of(step, row).floats;
  const float* own = floats == kNoFloats ? nullptr : step.spliced.data() + floats + op.first;
  for (int i = 0; i < op.in.width; ++i) out[i] = !own ? in[i] : op.adds ? in[i] + own[i] : own[i];
}

HostExecutor::HostExecutor(const Program& program, const Limits& limits, ThreadPool& pool)
    : buffers_(program.buffers),
      inputs_(program.inputs),
      outputs_(program.outputs),
      limits_(limits),
      pool_(pool),
      sampler_(vocabulary_of(program), limits.sequences),
      plain_steps_(limits.sequences) {
  for (int pass = 0; pass < program.passes(); ++pass) logits_.push_back(program.logits_of(pass));
  // An executor cannot recover from running out of memory in a step.
  rows_.all.reserve(limits.rows);
  rows_.picked.reserve(limits.outputs);
  for (StepResult& result : results_) result.outputs.reserve(limits.outputs);
}

void HostExecutor::submit(const Step& step) {
  assert(submitted_ == nullptr);
  check_step(step, limits_);
  submitted_ = &step;
}

void HostExecutor::sample(std::span<const TokenMask> masks) {
  plain_steps_.run(*std::exchange(submitted_, nullptr), results_.start(),
                   [&](const Step& step, StepResult& result) { run_plain(step, masks, result); });
}

void HostExecutor::run_plain(const Step& step, std::span<const TokenMask> masks,
                             StepResult& result) {
  locate_rows(step);
  write_inputs(step);
  forward(step, rows_);

  result.values.resize(outputs_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    result.values[i].clear();
    const Value value = outputs_[i].value;
    if (buffers_[value.buffer].pass == step.pass) read_value(value, result.values[i]);
  }
  if (logits_[step.pass]) sample_outputs(step, masks, result);
}

void HostExecutor::sample_outputs(const Step& step, std::span<const TokenMask> masks,
                                  StepResult& result) {
  const Value value = *logits_[step.pass];
  result.logits.clear();
  if (step.return_logits) read_value(value, result.logits);

  const HostRows logits = buffer_rows(value.buffer);
  result.outputs.resize(step.outputs.size());
  // Provisional rows read the penalty counts that the others then change.
  for (const bool provisional : {true, false}) {
    if (std::ranges::count(step.outputs, provisional, &StepOutput::provisional) == 0) continue;
    pool_.for_each(static_cast<int>(step.outputs.size()), [&](int i, int) {
      const StepOutput& output = step.outputs[i];
      if (output.provisional != provisional) return;
      sampler_.run(output, step.sequences[output.sequence].slot, rows_.picked[i].position,
                   masks.empty() ? TokenMask{} : masks[i],
                   {logits.data + i * logits.stride, static_cast<size_t>(value.width)},
                   result.outputs[i]);
    });
  }
}

const StepResult& HostExecutor::wait() { return results_.finish(); }

void HostExecutor::locate_rows(const Step& step) {
  rows_.all.clear();
  for (int s = 0; s < std::ssize(step.sequences); ++s) {
    const StepSequence& sequence = step.sequences[s];
    for (int i = 0; i < sequence.rows; ++i) {
      const int row = sequence.first_row + i;
      rows_.all.push_back({step.tokens[row], sequence.position + i, s, row});
    }
  }
  rows_.picked.clear();
  for (const StepOutput& output : step.outputs) rows_.picked.push_back(rows_.all[output.row]);
}

void HostExecutor::write_inputs(const Step& step) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const int64_t width = inputs_[i].value.width;
    const HostRows target = buffer_rows(inputs_[i].value.buffer);
    for (int64_t row = 0; row < std::ssize(rows_.all); ++row) {
      std::copy_n(step.inputs[i].data() + row * width, width, target.data + row * target.stride);
    }
  }
}

void HostExecutor::read_value(Value value, std::vector<float>& out) {
  const int64_t rows = std::ssize(rows_[buffers_[value.buffer].rows]);
  const HostRows source = buffer_rows(value.buffer);
  out.resize(rows * value.width);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(source.data + row * source.stride + value.offset, value.width,
                out.data() + row * value.width);
  }
}

}  // namespace lanner
