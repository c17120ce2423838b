// The Builder's checks of shapes, whose errors name the weight that is at fault.

#include "base/error.h"
#include "program/builder/builder.h"
#include "program/op_description.h"

namespace lanner {

int Builder::count_heads(Value value, int head_size) const {
  if (head_size <= 0 || value.width % head_size != 0) {
    fail("{} is {} wide, which is not a whole number of heads of {}", origin(value), value.width,
         head_size);
  }
  return value.width / head_size;
}

void Builder::expect_shape(std::optional<WeightId> id, int64_t rows, int64_t cols) const {
  if (!id) return;
  const Weight& found = (*this)[*id];
  if (found.rows != rows || found.cols != cols) {
    fail("{} has shape [{}, {}], expected [{}, {}]", found.name, found.rows, found.cols, rows,
         cols);
  }
}

void Builder::expect_floats(std::optional<WeightId> id, int64_t count) const {
  expect_shape(id, 1, count);
  if (id && (*this)[*id].format != Format::F32) {
    fail("{} is {}, expected f32", (*this)[*id].name, info((*this)[*id].format).name);
  }
}

void Builder::expect_inside(Value value) const {
  const int width = program_.buffers.at(value.buffer).width;
  if (value.offset < 0 || value.width <= 0 || value.width > width - value.offset) {
    fail("{} is {} wide, but {} columns from column {} are read", origin(value), width, value.width,
         value.offset);
  }
}

void Builder::expect_same_rows(Value value, Value model) const {
  if (rows(value) != rows(model)) {
    fail("only one of {} and {} has picked rows", origin(value), origin(model));
  }
}

void Builder::expect_alike(Value value, Value model) const {
  expect_same_rows(value, model);
  if (value.width != model.width) {
    fail("{} is {} wide, but {} is {} wide", origin(value), value.width, origin(model),
         model.width);
  }
}

// Follows first operands back to the weight that gave the value its width.
std::string Builder::origin(Value value) const {
  for (auto op = program_.ops.rbegin(); op != program_.ops.rend(); ++op) {
    const auto out = value_written(*op);
    if (!out || out->buffer != value.buffer) continue;
    std::optional<WeightId> source;
    if (const auto* linear = std::get_if<Linear>(&*op)) source = linear->parts[0].weight;
    if (const auto* embed = std::get_if<Embed>(&*op)) source = embed->table;
    if (source) return str("the output of {}", (*this)[*source].name);
    if (values_read(*op).empty()) break;
    value = values_read(*op).front();
  }
  for (const NamedValue& input : program_.inputs) {
    if (input.value.buffer == value.buffer) return str("input {}", input.name);
  }
  return "a value";
}

}  // namespace lanner
