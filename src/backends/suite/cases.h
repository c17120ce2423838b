#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/suite/scenario.h"

namespace lanner::suite {

enum Trait : uint8_t {
  kEveryKvType = 1,   // else only the backend's default
  kInvariance = 2,    // also run a row at a time, in other chunks and on other threads
  kLarge = 4,         // too slow for a sanitizer's build
  kVariant = 8,       // other cases reach its kernels, so `lanner doctor` takes it only with --full
  kInexactKeys = 16,  // products make them, so they would round to other FP8 numbers
};

struct Case {
  std::string name;
  int traits;
  std::function<Scenario()> make;
};

using Cases = std::vector<Case>;

void add_row_cases(Cases& cases);
void add_linear_cases(Cases& cases);
void add_adapter_cases(Cases& cases);
void add_experts_cases(Cases& cases);
void add_attention_cases(Cases& cases);
void add_image_cases(Cases& cases);
void add_recurrent_cases(Cases& cases);
void add_group_cases(Cases& cases);
void add_handoff_cases(Cases& cases);
void add_head_cases(Cases& cases);
void add_sampling_cases(Cases& cases);

struct CaseGroup {
  std::string_view name;  // in the report of `lanner doctor`
  void (*add)(Cases&);
};

inline constexpr CaseGroup kCaseGroups[] = {
    {"rows", add_row_cases},          {"products", add_linear_cases},
    {"experts", add_experts_cases},   {"attention", add_attention_cases},
    {"images", add_image_cases},      {"recurrence", add_recurrent_cases},
    {"grouped ops", add_group_cases}, {"handoffs", add_handoff_cases},
    {"draft heads", add_head_cases},  {"adapters", add_adapter_cases},
    {"sampling", add_sampling_cases}};

// A partner throws `message` in the fourth of six steps.
Scenario failing_handoff(const std::string& message);

// Steps of 1 to 300 rows, on both sides of where kernels change, then steps of decodes.
Schedule row_counts();

// Each 128 values become E4M3 numbers times a power of two, and the largest of them 448 times it,
// so that a kernel finds the same scale.
void round_to_fp8(std::span<float> row);

// Gives some rows of the first input channels past fp16's range, makes some tiny, and some zero.
void plant_outliers(const InputRow& row);

// A case of one program on row_counts(). `write` names the outputs.
Case simple_case(std::string name, int traits, Arithmetic arithmetic, float depth,
                 std::function<void(Sketch&)> write,
                 std::function<void(const InputRow&)> edit_input = {});

}  // namespace lanner::suite
