#pragma once

#include <span>
#include <vector>

#include "backends/common/flights.h"
#include "backends/common/host_memory.h"
#include "backends/common/plain_steps.h"
#include "base/thread_pool.h"
#include "program/backend.h"
#include "program/sampler.h"

namespace lanner {

struct RowInfo {
  Token token;
  int position;
  int sequence;  // index into Step::sequences
  int row;       // among all the step's rows
};

struct StepRows {
  std::vector<RowInfo> all, picked;

  std::span<const RowInfo> operator[](Rows rows) const { return rows == Rows::All ? all : picked; }
};

int table_row(const Embed& op, const Step& step, const RowInfo& row);

inline RowDetails details_of(const Step& step, const RowInfo& row) {
  return step.details_of(step.sequences[row.sequence], row.row);
}

// The end of the keys that a row sees.
int end_key(const Attend& op, const Step& step, const RowInfo& row);

// One row of a Splice.
void splice_row(const Splice& op, const Step& step, const RowInfo& row, const float* in,
                float* out);

// Floats in host memory: row r starts at data + r * stride.
struct HostRows {
  float* data;
  int64_t stride;
};

// Fitted to the CPU backend. The reference uses them too, so that it drafts as the CPU does.
inline constexpr DeviceSpeeds kHostSpeeds{
    .operations_per_byte = 25, .bytes_per_op = 5e4, .slowdown = 1, .surcharge = 0.25};

// The scratch of a device that computes on the host, which is one arena.
struct HostScratch final : ScratchSpace {
  explicit HostScratch(const ScratchSize& size) : memory(size.bytes()) {}

  HostMemory memory;
};

// What executors that compute on the host share: the order of steps, inputs and outputs, and
// sampling. The pass runs in sample(), so that submitting a step does not hold back the results of
// the one before.
class HostExecutor : public Executor {
 public:
  void submit(const Step& step) final;
  void sample(std::span<const TokenMask> masks) final;
  const StepResult& wait() final;

 protected:
  // `program` is the one that is run: after fusion, which renumbers buffers.
  HostExecutor(const Program& program, const Limits& limits, ThreadPool& pool);

  // Where a buffer lies. Inputs are written before forward(), and outputs and logits read after it.
  virtual HostRows buffer_rows(BufferId buffer) = 0;
  // Runs every op of the step's pass. There may be no picked rows.
  virtual void forward(const Step& step, const StepRows& rows) = 0;

 private:
  void run_plain(const Step& step, std::span<const TokenMask> masks, StepResult& result);
  void locate_rows(const Step& step);
  void write_inputs(const Step& step);
  void read_value(Value value, std::vector<float>& out);
  void sample_outputs(const Step& step, std::span<const TokenMask> masks, StepResult& result);

  std::vector<Buffer> buffers_;
  std::vector<NamedValue> inputs_, outputs_;
  std::vector<std::optional<Value>> logits_;  // of each pass
  Limits limits_;
  ThreadPool& pool_;
  Sampler sampler_;
  PlainSteps plain_steps_;

  const Step* submitted_ = nullptr;
  StepRows rows_;
  Flights<StepResult> results_;
};

}  // namespace lanner
