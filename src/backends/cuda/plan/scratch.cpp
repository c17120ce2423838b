#include "backends/cuda/plan/scratch.h"

#include <algorithm>

#include "backends/cuda/kernels/rows/groups.h"
#include "backends/cuda/kernels/rows/rows.h"
#include "backends/cuda/plan/narrow_buffers.h"
#include "base/sizes.h"
#include "program/op_description.h"

namespace lanner::cuda {
namespace {

int64_t operand_elements(int width, int rows) {
  return int64_t{round_up(width, kChunkColumns)} * round_up(rows, 8);
}

// The E4M3 form leaves half of the room free.
float* e4m3_scales(uint16_t* data, int64_t elements) {
  return reinterpret_cast<float*>(data + elements / 2);
}

}  // namespace

Scratch::Scratch(const Program& program, const Limits& limits, WeightStore& weights,
                 uint8_t* memory, std::span<const int64_t> offsets)
    : program_(program),
      limits_(limits),
      weights_(weights),
      memory_(memory),
      offsets_(offsets),
      uses_(program.buffers.size()),
      narrow_(find_narrow_buffers(program)) {
  for (const Op& op : program.ops) {
    for (const Value& value : values_read(op)) ++uses_[value.buffer].reads;
    if (const auto* linear = std::get_if<Linear>(&op)) {
      uses_[linear->in.buffer].requests.push_back({linear->in, linear->norm});
      if (linear->has_adapters()) {
        ++uses_[linear->in.buffer].adapted_requests;
        uses_[linear->out.buffer].has_adapted_writer = true;
      }
      if (takes_e4m3_inputs(program, *linear)) {
        uses_[linear->in.buffer].e4m3_requests.push_back({linear->in, linear->norm});
      }
    } else if (const auto* experts = std::get_if<Experts>(&op)) {
      uses_[experts->in.buffer].requests.push_back({experts->in, experts->norm});
    } else if (const auto* heads = std::get_if<HeadLinear>(&op)) {
      if (reads_operand(*heads)) uses_[heads->in.buffer].requests.push_back({heads->in});
    } else if (const auto* attend = std::get_if<Attend>(&op); attend && attend->value_queries) {
      uses_[attend->value_queries->buffer].requests.push_back({*attend->value_queries});
    }
  }
  for (const NamedValue& output : program.outputs) ++uses_[output.value.buffer].reads;
  if (program.logits) ++uses_[program.logits->buffer].reads;
  for (const Value& logits : program.draft_logits) ++uses_[logits.buffer].reads;
}

int Scratch::reserve(int64_t bytes) {
  lifetimes_.push_back({bytes, op_, op_});
  return static_cast<int>(lifetimes_.size()) - 1;
}

uint8_t* Scratch::use(int place) {
  lifetimes_[place].last_op = op_;
  return memory_ + (offsets_.empty() ? 0 : offsets_[place]);
}

Operand Scratch::temporary_operand(int width, int most_rows, bool e4m3) {
  const int64_t elements = operand_elements(width, most_rows);
  auto* data = temporary<uint16_t>(elements);
  return {.data = data, .width = width, .scales = e4m3 ? e4m3_scales(data, elements) : nullptr};
}

Floats Scratch::floats(const Value& value) {
  const int stride = round_up(program_.buffers[value.buffer].width, 4);
  int& place = uses_[value.buffer].place;
  if (place < 0) place = reserve(int64_t{4} * stride * most_rows(value));
  return {.data = reinterpret_cast<float*>(use(place)) + value.offset,
          .stride = stride,
          .narrow_column = static_cast<int16_t>(narrow_[value.buffer] ? value.offset : -1)};
}

RmsNorm Scratch::norm(const std::optional<NormSpec>& spec) {
  if (!spec) return {};
  return {.on = true, .epsilon = spec->epsilon, .gain = weights_.vector(spec->gain)};
}

Target Scratch::target(const Value& out, Writes writes, bool e4m3) {
  const Uses& uses = uses_[out.buffer];
  const auto request = std::ranges::find_if(uses.requests, [&](const Request& r) {
    return r.value == out && writes != Writes::Floats &&
           (writes != Writes::PlainOperand || !r.norm);
  });
  if (request == uses.requests.end()) return {.floats = floats(out)};
  const bool only_operand = std::ranges::count(uses.requests, *request) == uses.reads;
  return {only_operand ? Floats{} : floats(out),
          add_operand(out, request->norm, writes == Writes::AnyOperandWithSquares, e4m3)};
}

std::optional<Operand> Scratch::find_operand(const Value& value,
                                             const std::optional<NormSpec>& norm, bool e4m3) {
  const auto found = std::ranges::find_if(operands_, [&](const PlacedOperand& placed) {
    return placed.request == Request{value, norm} && (e4m3 || !placed.operand.scales);
  });
  if (found == operands_.end()) return std::nullopt;
  use(found->place);
  return found->operand;
}

Operand Scratch::add_operand(const Value& value, const std::optional<NormSpec>& spec,
                             bool with_squares, bool e4m3) {
  if (spec && value.width > kMaxNormWidth) {
    fail("the CUDA backend normalizes rows of at most {}, not {}", kMaxNormWidth, value.width);
  }
  const int64_t elements = operand_elements(value.width, most_rows(value));
  const int64_t squares = spec && with_squares ? elements / kTileRows : 0;
  const int place = reserve(2 * elements + 4 * squares);
  auto* data = reinterpret_cast<uint16_t*>(use(place));
  const Uses& uses = uses_[value.buffer];
  const auto readers = std::ranges::count(uses.e4m3_requests, Request{value, spec});
  e4m3 = e4m3 && readers > 0 && readers == std::ranges::count(uses.requests, Request{value, spec});
  const Operand operand{.data = data,
                        .width = value.width,
                        .norm = norm(spec),
                        .squares = squares ? reinterpret_cast<float*>(data + elements) : nullptr,
                        .scales = e4m3 ? e4m3_scales(data, elements) : nullptr};
  operands_.push_back({{value, spec}, operand, place});
  return operand;
}

}  // namespace lanner::cuda
