#pragma once

#include <array>

#include "backends/cpu/pass.h"

// Matrix products, as Linear and Experts share them.

namespace lanner::cpu {

// Some rows of `inputs` times a weight, and what is then done to the sums.
struct Product {
  const PackedMatrix* weight;
  const PackedMatrix* up = nullptr;  // of a gated activation
  int expert = 0;
  Inputs inputs;
  // Optional, with no activation or residual: what rounding took from `inputs`.
  Inputs remainders{};
  int first_row = 0, rows;
  Pointwise finish;  // from first_row on; the sums become its `in`, and when gated its `up`

  // Set by multiply().
  int first_task, task_rows, task_strips;
};

int64_t input_bytes(InputType type, int64_t rows, int columns);
// What a thread needs for prepare_row and multiply.
int64_t product_thread_bytes(int columns);

// Normalizes a row if asked, and makes it row `row` of each of `targets`.
void prepare_row(const Pass& pass, int thread, const float* in, int width,
                 const std::optional<NormSpec>& norm, std::span<const Inputs> targets, int row);

// Makes row `row` of `remainders` from what that row of `rounded`, an Int8 form of `in`, has lost.
void prepare_remainder(const Pass& pass, int thread, const float* in, int width,
                       const Inputs& rounded, const Inputs& remainders, int row);

// Runs all the products as one loop, with one barrier.
Work multiply(const Pass& pass, std::span<Product> products);

// For each part, its bias plus what each row's adapter adds. That takes low_rank_bytes of `shared`.
std::array<FloatRows, kMaxLinearParts> row_biases(const Linear& op, const Pass& pass,
                                                  Carver& shared);
int64_t low_rank_bytes(const Linear& op, const Setup& setup);

}  // namespace lanner::cpu
