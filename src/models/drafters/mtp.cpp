// A model's own multi-token prediction layer, which is numbered after its last:
//
//   x = layer(eh_proj([enorm(embed(token)), hnorm(state before)]));  state = norm(x)
//
// The model's state is taken after its final norm. The embedding and output head are the model's.
// Where the residual has several streams, the state is those streams, each is joined to the token
// by itself, and a mixer takes the place of the last norm.

#include <array>

#include "base/error.h"
#include "models/drafters/head_network.h"
#include "models/family.h"
#include "models/files/standard_config.h"

namespace lanner::models {
namespace {

Value join_each_stream(HeadNetwork& net, Value token, Value streams, const Layer& layer) {
  NormSpec spec = net.rms_spec();
  spec.gain = net.vector(layer / "hnorm.weight", streams.width);
  streams = net.norm(streams, spec, net.width);
  const std::vector<WeightId> halves =
      net.matrix_parts(std::array{token, token}, layer / "eh_proj", net.width);
  const Value shared = net.linear(token, {halves[0]});
  std::vector<Value> joined;
  for (int first = 0; first < streams.width; first += net.width) {
    joined.push_back(net.add(shared, net.linear(streams.columns(first, net.width), {halves[1]})));
  }
  return net.side_by_side(joined);
}

}  // namespace

Model mtp_head(HeadNetwork net) {
  const Family& family = family_of(net.config);
  if (family.name() != net.model().family) {
    net.refuse(
        str("it is of the family {}, and the model of {}", family.name(), net.model().family));
  }
  if (!family.predictor_layer) fail("lanner cannot run the MTP head of {}", family.name());
  const int index = net.config.size("num_hidden_layers");
  net.expect("a hidden size", net.width, net.model_width());
  net.expect("a layer count", index, net.model_layers());
  net.expect("a vocabulary", net.config.size("vocab_size"), net.model().vocabulary_size);

  const Layer layer{.index = index, .prefix = str("layers.{}.", index), .type = kFullLayer};
  const bool has_streams = family.predictor_mixer != nullptr;
  const Value states = has_streams ? net.last_residual() : net.final_state(Rows::All);
  const Value stream = net.pick_rows(net.chain(states, [&](Value state) {
    const Value token = net.rms_norm(net.embed_as_model(), layer / "enorm");
    const Value x =
        has_streams ? join_each_stream(net, token, state, layer)
                    : net.project_joined(std::array{token, net.rms_norm(state, layer / "hnorm")},
                                         layer / "eh_proj", net.width);
    return family.predictor_layer(net, x, layer);
  }));
  HeadNetwork::Ending ending{.stream = stream, .output = net.model_output()};
  if (!has_streams) ending.norm = net.gain_of(layer / "shared_head.norm", net.width);
  net.keep(net.normed(ending));
  if (has_streams) ending.stream = family.predictor_mixer(net, stream, layer);
  return std::move(net).finish_head({.name = "MTP"}, ending);
}

}  // namespace lanner::models
