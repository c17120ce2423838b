// A model's own multi-token prediction layer, which is numbered after its last:
//
//   x = layer(eh_proj([enorm(embed(token)), hnorm(state before)]));  state = norm(x)
//
// The model's state is taken after its final norm. The embedding and output head are the model's.

#include <array>

#include "base/error.h"
#include "models/drafters/head_network.h"
#include "models/family.h"
#include "models/files/standard_config.h"

namespace lanner::models {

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
  const Value stream = net.pick_rows(net.chain(net.final_state(Rows::All), [&](Value state) {
    const Value token = net.rms_norm(net.embed_as_model(), layer / "enorm");
    const std::array both = {token, net.rms_norm(state, layer / "hnorm")};
    return family.predictor_layer(net, net.project_joined(both, layer / "eh_proj", net.width),
                                  layer);
  }));
  const NormSpec norm = net.gain_of(layer / "shared_head.norm", net.width);
  net.keep(net.norm(stream, norm));
  const WeightId output = net.model_output();
  return std::move(net).finish_head({.name = "MTP"}, {stream, norm, output});
}

}  // namespace lanner::models
