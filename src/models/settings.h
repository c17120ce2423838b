#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/config.h"
#include "program/ops.h"

// Config values that several families read. Each refuses, by its key, a value that cannot run.

namespace lanner::models {

// Above 0, and finite as a float. An absent key gives the fallback, unchecked.
float positive(const Config& config, std::string_view key, std::optional<float> fallback = {});

int size_within(const Config& config, std::string_view key, int least, int most);

// From Transformers' name for it.
Activation activation(const Config& config, std::string_view key, std::string_view fallback);

struct Heads {
  int queries, keys;  // how many there are
  int size;

  int64_t query_width() const { return int64_t{queries} * size; }
  int64_t key_width() const { return int64_t{keys} * size; }
};

Heads read_heads(const Config& config, std::string_view size_key = "head_dim",
                 std::string_view kv_heads_key = "num_key_value_heads");

// The experts that a row uses.
int experts_used(const Config& config);

}  // namespace lanner::models
