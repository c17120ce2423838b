#pragma once

#include "program/backend.h"

namespace lanner::vulkan {

// A submission is full when its shares of these two add up to 1.
struct SubmissionLimit {
  double bytes, operations;
};

// The numbers that choose among shaders and shapes, which were fitted to a card and not derived.
// None of them decides what a deterministic run computes.
struct Costs {
  // On cooperative matrices, a step's second row is dear and the next ones cheap.
  DeviceSpeeds matrix_speeds, plain_speeds;
  // AMD's and Windows' drivers allow a submission 2 s. These take about a quarter of that on the
  // slowest device of each kind, going by vendors' figures: an RTX 2060, an RX 550, a UHD 620.
  SubmissionLimit matrix_submission, plain_submission, integrated_submission, emulated_submission;
  // A long step delays the other requests, and a card's memory is a fair sign of its speed.
  int64_t large_card_bytes;
  int plain_step_rows, large_plain_step_rows, step_rows, large_card_step_rows;
  // Up to this many rows, or choices of experts, multiply_rows is faster than multiply_tiles.
  uint32_t untiled_rows, untiled_choices;
  uint32_t unstaged_rows;    // and up to this many, than the products on cooperative matrices
  uint32_t direct_rows;      // up to this many, multiply_direct is faster than large tiles
  uint32_t small_tile_rows;  // a product of more rows may take large tiles
  // With no cooperative matrices, attention takes a sequence of this many rows one by one.
  int rows_attended_alone;
  // With this many workgroups for each core, attention gains nothing from splitting its keys.
  uint32_t unsplit_workgroups;
  uint32_t unsplit_keys;  // nor with so few keys, since merging takes a dispatch
  // From this many sequences, decoding attends on cooperative matrices, with this many subgroups.
  uint32_t crowded_rows, crowded_subgroups;
  // A shared expert runs on the cores that the others leave idle, if those are one in so many.
  uint32_t most_cores_to_one_idle;
};

// Fitted to an H200, and used on every card.
inline constexpr Costs kCosts{.matrix_speeds = {.operations_per_byte = 100,
                                                .bytes_per_op = 1e7,
                                                .slowdown = 1.1,
                                                .surcharge = 0.5},
                              .plain_speeds = {.operations_per_byte = 7,
                                               .bytes_per_op = 1e7,
                                               .slowdown = 1.1,
                                               .surcharge = 0.2},
                              .matrix_submission = {.bytes = 6e10, .operations = 4e12},
                              .plain_submission = {.bytes = 3e10, .operations = 2e11},
                              .integrated_submission = {.bytes = 8e9, .operations = 5e10},
                              .emulated_submission = {.bytes = 5e8, .operations = 1e8},
                              .large_card_bytes = int64_t{30} << 30,
                              .plain_step_rows = 256,
                              .large_plain_step_rows = 2048,
                              .step_rows = 1024,
                              .large_card_step_rows = 4096,
                              .untiled_rows = 16,
                              .untiled_choices = 64,
                              .unstaged_rows = 4,
                              .direct_rows = 256,
                              .small_tile_rows = 64,
                              .rows_attended_alone = 8,
                              .unsplit_workgroups = 4,
                              .unsplit_keys = 512,
                              .crowded_rows = 16,
                              .crowded_subgroups = 2,
                              .most_cores_to_one_idle = 40};

}  // namespace lanner::vulkan
