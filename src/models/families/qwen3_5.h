// What Qwen4 takes over from Qwen3.5.
#pragma once

#include "models/family.h"
#include "models/network.h"

namespace lanner::models {

// The layer's `linear_attn`, whose normalized heads are multiplied by gate(z).
Value delta_net(Network& net, Value x, const Layer& layer, int key_heads, const Activation& gate);

// The layer's routed experts and its shared one, plus `stream` if there is one.
Value add_experts(Network& net, std::optional<Value> stream, Value x, const Layer& layer);

// Replaces a matrix, if it is there, by two, the second of which has its last `rows`.
void split_last_rows(Tensors& tensors, const std::string& prefix, const char* fused,
                     const char* first, const char* second, int64_t rows);

void complete_qwen3_5(const Config& given, Json& config);
void qwen3_5_from_safetensors(Tensors& tensors, const Config& config);
void qwen3_5_from_gguf(Tensors& tensors, const Config& config);
void read_qwen3_5(GgufConfigReader& file);
void write_qwen3_5(GgufKeyWriter& file);
GgufSpelling qwen3_5_gguf(std::string_view architecture,
                          decltype(GgufSpelling::arrange) arrange = qwen3_5_from_gguf);

}  // namespace lanner::models
