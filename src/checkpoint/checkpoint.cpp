#include "checkpoint/checkpoint.h"

#include <charconv>

#include "base/error.h"
#include "base/log.h"

namespace lanner {

std::optional<Weight> take(Tensors& tensors, const std::string& name) {
  auto node = tensors.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

std::optional<int> layer_of(std::string_view tensor_name) {
  const std::string_view rest = tensor_name.substr(tensor_name.find('.') + 1);
  int layer = 0;
  const char* last = rest.data() + rest.size();
  const auto [end, error] = std::from_chars(rest.data(), last, layer);
  if (error != std::errc() || layer < 0 || end == last || *end != '.') return std::nullopt;
  return layer;
}

Checkpoint Checkpoint::with_tensors(Tensors tensors) const {
  return {config_, std::move(tensors), source_, stored_name_};
}

Weight Checkpoint::tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    std::optional<std::string> own_name;
    if (stored_name_) own_name = stored_name_(name);
    fail("{}: the tensor {} is missing", source_, own_name.value_or(std::string(name)));
  }
  used_.emplace(name);
  return found->second;
}

Weight Checkpoint::matrix(std::string_view name, int64_t rows, int64_t cols) const {
  Weight weight = tensor(name);
  if (weight.rows != rows || weight.cols != cols) {
    const auto shape = [](int64_t r, int64_t c) {
      return r == 1 ? str("[{}]", c) : str("[{}, {}]", r, c);
    };
    fail("{}: {} has shape {}, but the config implies {}", source_, weight.name,
         shape(weight.rows, weight.cols), shape(rows, cols));
  }
  return weight;
}

void Checkpoint::ignore(std::string_view prefix) const {
  for (auto entry = tensors_.lower_bound(prefix);
       entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
    used_.insert(entry->first);
  }
}

void Checkpoint::warn_about_unused() const {
  constexpr int kListed = 5;
  std::string names;
  int count = 0;
  for (const auto& [name, weight] : tensors_) {
    if (used_.contains(name) || ++count > kListed) continue;
    names += str("{}{:.200}", count > 1 ? ", " : "", weight.name);
  }
  if (count > kListed) names += str(" and {} more", count - kListed);
  if (count > 0) log_warning(str("{} has tensors that the model does not use: {}", source_, names));
}

}  // namespace lanner
