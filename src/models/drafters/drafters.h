#pragma once

#include <filesystem>
#include <optional>

#include "models/model.h"

// Draft heads: small networks that guess a model's next tokens from its hidden states.

namespace lanner {

struct HeadOptions {
  BuildOptions build;
  // A head needs the model's last ops on every row, and not only on the picked ones. With this they
  // run on both, since moving the pick changes the last bits of a GPU's logits.
  bool keeps_bits = false;
};

// Whether a config.json, a GGUF or either kind of files is a draft head, and no whole model.
bool is_draft_head(const Config& written);
bool is_draft_head(const GgufMetadata& metadata);
bool is_draft_head(const ModelFiles& files);

// The head that lies beside a GGUF under its name, as mtp-NAME.gguf does beside NAME-Q4_K_M.gguf.
// With a prefix such as "mtp-", only that kind counts.
std::optional<std::filesystem::path> find_side_head(const ModelFiles& model,
                                                    std::string_view wanted = "");

// Each adds a head to an unfused model, and reads no matrix. The first needs Model::predictor. The
// second throws, naming both, if the head was made for another model.
Model with_own_head(Model model, const HeadOptions& options);
Model with_head(Model model, const ModelFiles& head, const HeadOptions& options);

}  // namespace lanner
