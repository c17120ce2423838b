#pragma once

#include "checkpoint/checkpoint.h"

// Between the layouts that files have and the one that open_checkpoint.h describes.

namespace lanner {

// Edits a model's tensors once they have their standard names, and the standard order of rows.
using EditTensors = std::function<void(Tensors& tensors, const Config& config)>;

Tensors from_safetensors_layout(Tensors stored, const Config& config, const EditTensors& edit = {});

// This also renames; a tensor whose name is unknown keeps it.
Tensors from_gguf_layout(const Tensors& stored, const Config& config);

// Names stay as they are.
Tensors in_gguf_row_order(Tensors standard, const Config& config);

// Of the tensors of a model's MTP head, which is the layer after its last.
std::string predictor_prefix(const Config& config);

// For families' own layouts:

// In each tensor's name, replaces the first text of each pair, where it occurs, by the second.
void rename_tensors(Tensors& tensors,
                    std::initializer_list<std::pair<std::string_view, std::string_view>> changes);

// Replaces a projection of the residual stream by `parts`, each a name and its number of outputs.
// All names are those of modules, after `prefix`.
void split_rows(const Checkpoint& checkpoint, Tensors& tensors, const std::string& prefix,
                std::string_view fused,
                std::initializer_list<std::pair<std::string_view, int64_t>> parts);

// Of a matrix whose rows are in one stretch for each head, `count` rows from `first` of each.
Weight rows_of_each_head(const Weight& fused, int64_t heads, int64_t first, int64_t count);

// The weight with `part` after its name, so that a message tells which view of a tensor it means.
Weight labelled(Weight weight, std::string_view part);

// The gain of a norm whose file holds the gain less 1.
Weight plus_one(const Weight& stored);

}  // namespace lanner
