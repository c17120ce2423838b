#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/kernels/queue.h"
#include "program/backend.h"

namespace lanner::cuda {

// A shape of the wide product's blocks, and roughly what it takes.
struct WideShape {
  int tile_rows, weight_tiles;
  // For each chunk of a job, and to start and end the job, if it has a multiprocessor to itself.
  double chunk_cycles, job_cycles;
  int resident = 1;  // blocks that run at once
};

// The numbers that choose among kernels and shapes, which were fitted to a card and not derived.
// None of them decides what a deterministic run computes.
struct Costs {
  DeviceSpeeds speeds;
  // Longer steps are a little faster, and need working memory in proportion. A large card takes
  // so many rows for each multiprocessor, which makes whole waves of the products' jobs.
  int64_t large_card_bytes;
  int step_rows, large_card_rows_each;
  // The row kernel that finishes a product whose columns were split.
  double finish_cycles, finish_floats_per_cycle;
  // By the rows that an expert gets on average: up to the first it takes the skinny product, up to
  // the second wide tiles of 32 rows, up to the third of 64, and beyond that of 128.
  int skinny_expert_rows, small_tile_expert_rows, medium_tile_expert_rows;
  int sorted_choices;  // from this many choices of experts on, sorting them pays for its launch
  int band_bytes;      // of a product's inputs, that stay in L2 while the weights pass
  std::array<WideShape, 10> hopper_shapes;
  WideShape in_turn_shape;  // only for a deterministic product
  std::array<WideShape, 2> portable_shapes;
  std::array<WideShape, 3> e4m3_shapes;
  std::array<WideShape, 1> int8_shapes;
  // How much faster than bf16 the probe must find int8 for products to use it. The int8 product
  // also has to round its inputs, and is less exact.
  double least_int8_gain;
  // What one multiprocessor does in a second while attention to decodes has a share of the card.
  struct {
    double cache_bytes, operations, e4m3_operations;
    double tile_seconds;  // to start and end a job of attention by tile
    int step;             // beside products, shares are multiples of this
  } shared;
  int least_widened_reads;  // of each key by tiles, for a cache of bytes to be widened first
  // When a step gains by running in Halves.
  int least_half_decodes;
  double least_cache_to_weights, least_turn_bytes;
};

// Fitted to an H200, and used on every card.
inline constexpr Costs kCosts{
    .speeds = {.operations_per_byte = 100, .bytes_per_op = 1e7, .slowdown = 1.1, .surcharge = 0},
    .large_card_bytes = int64_t{30} << 30,
    .step_rows = 1024,
    .large_card_rows_each = 32,
    .finish_cycles = 5000,
    .finish_floats_per_cycle = 400,
    .skinny_expert_rows = 12,
    .small_tile_expert_rows = 20,
    .medium_tile_expert_rows = 64,
    .sorted_choices = 12,
    .band_bytes = 17 << 20,
    .hopper_shapes = {{{256, 8, 1100, 5000},
                       {32, 16, 700, 2500},
                       {32, 12, 583, 2500},
                       {32, 8, 467, 2500},
                       {64, 16, 800, 2500},
                       {64, 12, 667, 2500},
                       {64, 8, 533, 2500},
                       {128, 16, 1150, 5000},
                       {128, 12, 958, 5000},
                       {128, 8, 767, 5000}}},
    .in_turn_shape = {176, 8, 820, 5000},
    .portable_shapes = {{{64, 8, 375, 1250}, {128, 8, 575, 2500}}},
    .e4m3_shapes = {{{128, 16, 600, 4000}, {128, 12, 480, 3500}, {128, 8, 380, 3000}}},
    .int8_shapes = {{{128, 16, 3300, 10000}}},
    .least_int8_gain = 1.6,
    .shared = {.cache_bytes = 54e9,
               .operations = 3.9e12,
               .e4m3_operations = 6.5e12,
               .tile_seconds = 3e-6,
               .step = 6},
    .least_widened_reads = 8,
    .least_half_decodes = 320,
    .least_cache_to_weights = 6,
    .least_turn_bytes = 5e8};

// How many multiprocessors should read so much cache, to end with the rest, whose work would take
// one of them `other_seconds`. It is a multiple of `step`, which is even.
inline int attention_share(const Card& card, double cache_bytes, double other_seconds, int step) {
  const double seconds = cache_bytes / kCosts.shared.cache_bytes;
  const double share = card.multiprocessors * std::min(seconds / (seconds + other_seconds), 0.6);
  return std::max(static_cast<int>(std::lround(share / step)), 1) * step;
}

}  // namespace lanner::cuda
