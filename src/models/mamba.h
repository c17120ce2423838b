// The Mamba-2 layer of hybrid models. Its settings have Granite's keys: mamba_n_heads,
// mamba_d_head, mamba_n_groups, mamba_d_state, mamba_d_conv, mamba_conv_bias and mamba_proj_bias.
#pragma once

#include "models/family.h"
#include "models/network.h"

namespace lanner::models {

// The layer's `mamba`.
Value mamba(Network& net, Value x, const Layer& layer);

// Gives the layers' small tensors the values and shapes that a GGUF has.
void standardize_mamba(Tensors& tensors, const Config& config);

// The entry of layer_types that `type` is another name for, or else `type`.
std::string hybrid_layer_type(const std::string& type);

inline constexpr NamePair kMambaNames[] = {
    {"blk.#.ssm_in", "layers.#.mamba.in_proj"},
    {"blk.#.ssm_conv1d", "layers.#.mamba.conv1d"},
    {"blk.#.ssm_dt.bias", "layers.#.mamba.dt_bias"},
    {"blk.#.ssm_a", "layers.#.mamba.A"},
    {"blk.#.ssm_d", "layers.#.mamba.D"},
    {"blk.#.ssm_norm", "layers.#.mamba.norm"},
    {"blk.#.ssm_out", "layers.#.mamba.out_proj"},
};

inline Precision mamba_precision() { return {.f32 = {".ssm_conv1d.", ".ssm_norm."}}; }

// A GGUF gives a layer without attention no KV heads. Reading makes those layers recurrent.
void read_mamba(GgufConfigReader& file);
void write_mamba(GgufKeyWriter& file);

}  // namespace lanner::models
