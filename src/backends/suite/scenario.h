#pragma once

#include <functional>
#include <map>

#include "backends/suite/sketch.h"
#include "program/model_memory.h"

namespace lanner::suite {

// The next rows of a sequence. Its pages are reused once it has had its last chunk.
struct Chunk {
  int sequence;
  int rows;
  int picked = 1;             // the last rows are outputs, if the program has any picked rows
  bool samples = true;        // the very last of them; the others score the next token
  bool last_sampled = false;  // the first token is kLastSampled
};

// The chunks of each step.
using Schedule = std::vector<std::vector<Chunk>>;

// A token's identity, whatever the schedule. Its id and its inputs depend only on this.
struct Place {
  int sequence, position;

  auto operator<=>(const Place&) const = default;
};

// One row of one input, which comes filled with standard normal numbers.
struct InputRow {
  int input;
  Place place;
  int row_in_chunk;
  std::span<float> values;
  Random& random;
};

// The roughest arithmetic that a program needs. Each backend states a tolerance for each.
enum class Arithmetic : uint8_t {
  Float32,
  Lookup,
  FloatProduct,
  QuantizedProduct,
  Fp8Product,  // whose inputs may be rounded to FP8
  Attention,
  Recurrence
};

constexpr Arithmetic product_of(const Encoding& encoding) {
  if (encoding.scaling.fp8_inputs) return Arithmetic::Fp8Product;
  return is_quantized(encoding.format) ? Arithmetic::QuantizedProduct : Arithmetic::FloatProduct;
}

// A program and the steps to run it on.
struct Scenario {
  Program program;
  Schedule schedule;
  Arithmetic arithmetic = Arithmetic::Float32;
  // How many times one product's error the whole program makes: a gated pair doubles it.
  float depth = 1;

  int vocabulary = 1;      // tokens are drawn under this
  int first_position = 0;  // for programs with no cache
  int slots = 0;           // if given, sequences that are this far apart share a slot
  // Sequences that go on from another's state after a place. For programs with no cache.
  std::map<int, Place> forks;
  int token_types = 0;  // if given, odd sequences draw types under this
  int adapters = 0;     // sequences take so many adapters in turn, and then one takes none
  bool picks_first_rows = false;  // of each chunk, instead of its last
  bool return_logits = false;
  std::function<void(const InputRow&)> edit_input;
  // Odd sequences turn by this much more. A row to which edit_details gives floats gets random
  // ones.
  int rope_shift = 0;
  std::function<void(Place, RowDetails&)> edit_details;
  std::function<void(Place, StepOutput&)> edit_output;
  std::function<std::vector<uint32_t>(Place)> mask;

  Token token_at(Place place) const;
};

// What a backend gave.
struct Trace {
  struct Row {
    int step, row, step_rows;
    std::vector<float> values;
  };
  struct Result {
    int step;
    OutputResult output;
  };

  std::map<std::string, std::map<Place, Row>> values;  // by output name, with "logits"
  std::map<Place, Result> results;
};

// Runs `program`, which is the scenario's or a fusion of it, with two steps in flight, over
// shuffled pages that are released behind their windows.
Trace play(Device& device, const Program& program, const Scenario& scenario,
           const Schedule& schedule, KvType kv_type, bool return_logits,
           bool compact_weights = false);

// The same, with an executor that the caller makes.
using Loader = std::function<std::unique_ptr<Executor>(const Limits&, std::span<const int> pages,
                                                       ModelMemory&)>;
Trace play(const Loader& load, int page_tokens, const Program& program, const Scenario& scenario,
           const Schedule& schedule, KvType kv_type, bool return_logits);

// The same rows, with each chunk cut into pieces of at most `rows` that take a step each.
Schedule split(const Schedule& schedule, int rows);

// One step with a row for each of the sequences [first, first + count).
std::vector<Chunk> decodes(int first, int count);

}  // namespace lanner::suite
