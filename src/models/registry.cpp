#include <algorithm>

#include "base/error.h"
#include "models/family.h"

// Where families share a GGUF architecture, the first reads the files that no other has marked.
// clang-format off
#define LANNER_FAMILIES(FAMILY) \
  FAMILY(kBert) \
  FAMILY(kBloom) \
  FAMILY(kDeepseek) \
  FAMILY(kDeepseekV2) \
  FAMILY(kGemma2) \
  FAMILY(kGemma3) \
  FAMILY(kGemma4) \
  FAMILY(kGemma4Unified) \
  FAMILY(kGemmaEmbedding) \
  FAMILY(kGlm4Moe) \
  FAMILY(kGlm4MoeLite) \
  FAMILY(kGpt2) \
  FAMILY(kGptOss) \
  FAMILY(kGranite) \
  FAMILY(kGraniteHybrid) \
  FAMILY(kLlama) \
  FAMILY(kMinistral3) \
  FAMILY(kMistral) \
  FAMILY(kMixtral) \
  FAMILY(kModernBert) \
  FAMILY(kNemotronH) \
  FAMILY(kNemotronHMoe) \
  FAMILY(kNomicBert) \
  FAMILY(kPhi3) \
  FAMILY(kQwen2) \
  FAMILY(kQwen3) \
  FAMILY(kQwen35) \
  FAMILY(kQwen35Moe) \
  FAMILY(kQwen3Moe) \
  FAMILY(kQwen3Next) \
  FAMILY(kQwen3Vl) \
  FAMILY(kQwen3VlMoe) \
  FAMILY(kQwen4) \
  FAMILY(kQwen4Moe) \
  FAMILY(kRoberta) \
  FAMILY(kSmollm3) \
  FAMILY(kXlmRoberta)
// clang-format on

namespace lanner {
namespace models {

#define LANNER_DECLARE_FAMILY(name) extern const Family name;
LANNER_FAMILIES(LANNER_DECLARE_FAMILY)

}  // namespace models
namespace {

#define LANNER_LIST_FAMILY(name) &models::name,
constexpr const Family* kFamilies[] = {LANNER_FAMILIES(LANNER_LIST_FAMILY)};

[[noreturn]] void refuse_family(std::string_view name, std::string_view source) {
  std::string known;
  for (const Family* family : kFamilies) {
    known += str("{}{}", known.empty() ? "" : ", ", family->name());
  }
  fail("{}: the model family \"{:.100}\" is not supported; lanner runs {}", source, name, known);
}

}  // namespace

const Family& family_of(const Config& config) {
  const std::string model_type = config.string("model_type");
  for (const Family* family : kFamilies) {
    if (std::ranges::count(family->model_types, model_type) > 0) return *family;
  }
  refuse_family(model_type, config.source());
}

const Family& family_of(const GgufMetadata& metadata) {
  const auto architecture = metadata.string("general.architecture");
  if (!architecture) fail("{}: general.architecture is missing", metadata.source());
  const Family* unmarked = nullptr;
  for (const Family* family : kFamilies) {
    const GgufSpelling& gguf = family->gguf;
    if (gguf.architecture != *architecture) continue;
    if (gguf.marked_by.empty()) {
      if (!unmarked) unmarked = family;
    } else if (metadata.integer(str("{}.{}", gguf.architecture, gguf.marked_by)) > 0) {
      return *family;
    }
  }
  if (!unmarked) refuse_family(*architecture, metadata.source());
  return *unmarked;
}

}  // namespace lanner
