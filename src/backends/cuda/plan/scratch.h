#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/kernels/values.h"
#include "backends/cuda/weights.h"
#include "program/backend.h"
#include "program/buffer_plan.h"

namespace lanner::cuda {

// Where a program's values live, and in which forms. A plan is built twice, asking the same things
// in the same order: the first time only to learn the lifetimes, from which come the second's
// offsets.
class Scratch {
 public:
  // Which operand a kernel can write beside its floats.
  enum class Writes : uint8_t {
    Floats,
    PlainOperand,
    AnyOperand,
    AnyOperandWithSquares,  // it may see only part of a row
  };

  Scratch(const Program& program, const Limits& limits, WeightStore& weights, uint8_t* memory,
          std::span<const int64_t> offsets);

  // What is asked for from now on is in use during this op.
  void move_to(int op) { op_ = op; }
  const std::vector<Lifetime>& lifetimes() const { return lifetimes_; }

  Rows rows_of(const Value& value) const { return program_.buffers[value.buffer].rows; }
  int most_rows(const Value& value) const {
    return rows_of(value) == Rows::All ? limits_.rows : limits_.outputs;
  }

  // For this op alone.
  template <class T>
  T* temporary(int64_t count) {
    return reinterpret_cast<T*>(use(reserve(count * sizeof(T))));
  }
  Operand temporary_operand(int width, int most_rows, bool e4m3 = false);

  Floats floats(const Value& value);
  Floats floats(const std::optional<Value>& value) { return value ? floats(*value) : Floats{}; }
  RmsNorm norm(const std::optional<NormSpec>& spec);

  // The forms of an op's result that later ops need. In each of these, `e4m3` says that the kernel
  // can write or read that form.
  Target target(const Value& out, Writes writes, bool e4m3 = false);
  // An operand that an earlier kernel wrote, if there is one.
  std::optional<Operand> find_operand(const Value& value, const std::optional<NormSpec>& norm,
                                      bool e4m3 = false);
  // A new one, which the caller must have written.
  Operand add_operand(const Value& value, const std::optional<NormSpec>& norm, bool with_squares,
                      bool e4m3 = false);
  // Whether a product with adapters writes the value, and all products that read it have adapters.
  bool joins_adapters(const Value& value) const {
    const Uses& uses = uses_[value.buffer];
    return uses.has_adapted_writer && uses.adapted_requests == std::ssize(uses.requests);
  }

 private:
  struct Request {
    Value value;
    std::optional<NormSpec> norm;
    bool operator==(const Request&) const = default;
  };
  struct PlacedOperand {
    Request request;
    Operand operand;
    int place;
  };
  struct Uses {
    int reads = 0;
    std::vector<Request> requests;       // the reads by products
    std::vector<Request> e4m3_requests;  // those of them that can read that form
    int adapted_requests = 0;            // and how many of them have adapters
    bool has_adapted_writer = false;
    int place = -1;  // of the floats
  };

  int reserve(int64_t bytes);
  uint8_t* use(int place);

  const Program& program_;
  Limits limits_;
  WeightStore& weights_;
  uint8_t* memory_;
  std::span<const int64_t> offsets_;
  int op_ = 0;
  std::vector<Lifetime> lifetimes_;
  std::vector<Uses> uses_;  // by buffer
  std::vector<bool> narrow_;
  std::vector<PlacedOperand> operands_;
};

// An operand as laid out for a step. Only the skinny product leaves the norm's factor to its
// reader.
inline Operand sized_for(Operand operand, int rows, bool skinny) {
  operand.pitch = (rows + 7) / 8 * 8;
  if (!skinny) operand.squares = nullptr;
  return operand;
}

}  // namespace lanner::cuda
