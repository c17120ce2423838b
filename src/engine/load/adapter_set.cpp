#include "engine/load/adapter_set.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/option_name.h"
#include "engine/run/cache_owner.h"

namespace lanner {
namespace {

Digest extended(const Digest& digest, const std::string& place, const Weight& weight) {
  const std::string label =
      str("{}\n{} {} {}\n", place, info(weight.format).name, weight.rows, weight.cols);
  std::vector<std::byte> bytes(weight.bytes());
  weight.read(0, bytes);
  return digest_of({std::as_bytes(std::span(digest)), std::as_bytes(std::span(label)), bytes});
}

}  // namespace

AdapterSet::AdapterSet(const Program& unfused, const EngineOptions& options)
    : digests_(options.adapters.size()) {
  for (const NamedAdapter& adapter : options.adapters) names_.push_back(adapter.name);
  if (!options.prefix_cache) return;
  for (const Op& op : unfused.ops) {
    const auto* linear = std::get_if<Linear>(&op);
    if (!linear) continue;
    const Projection& projection = linear->parts[0];
    const std::string& place = unfused.weights[projection.weight].name;
    for (const LowRank& low_rank : projection.low_ranks) {
      Digest& digest = digests_[low_rank.adapter];
      digest = extended(digest, place, unfused.weights[low_rank.down]);
      digest = extended(digest, place, unfused.weights[low_rank.up]);
    }
  }
}

AdapterChoice AdapterSet::choose(const std::optional<std::string>& name,
                                 std::string_view cache_owner, std::string_view cache_salt) const {
  const CacheScope scope = cache_scope_of(cache_owner, cache_salt);
  if (name ? name->empty() : names_.empty()) return {.scope = scope};
  const auto found = name ? std::ranges::find(names_, *name) : names_.begin();
  if (name ? found == names_.end() : names_.size() > 1) {
    std::string listed;
    for (const std::string& known : names_) listed += (listed.empty() ? "" : ", ") + known;
    fail<InvalidRequest>(
        "{} {}; {}", field_name("adapter"),
        name ? str("'{:.200}' is not loaded", *name) : "must name one, or be empty",
        listed.empty() ? "the model has none" : "the adapters are " + listed);
  }
  const auto adapter = static_cast<int>(found - names_.begin());
  const Digest both =
      digest_of({std::as_bytes(std::span(digests_[adapter])), std::as_bytes(std::span(scope))});
  return {adapter, std::bit_cast<CacheScope>(both)};
}

}  // namespace lanner
