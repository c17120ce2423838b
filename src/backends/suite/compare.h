#pragma once

#include <string>

#include "backends/suite/scenario.h"

namespace lanner::suite {

struct Comparison {
  std::string faults;  // empty if the traces agree
  double worst = 0;    // the largest error of a row
};

// A row's error is |got - expected| / |expected| in the Euclidean norm. It must be within
// `tolerance`, and no one column may be far beyond its share. Tokens must be the same, unless
// `expected` has logits that put the two within the tolerance of each other.
Comparison compare(const Trace& got, const Trace& expected, double tolerance);

// Every value, token and logprob must have the same bits.
std::string compare_bits(const Trace& got, const Trace& expected);

}  // namespace lanner::suite
