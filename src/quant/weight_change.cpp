#include "quant/weight_change.h"

#include <algorithm>
#include <map>

#include "quant/views.h"

namespace lanner {
namespace {

// As f32 of `cols` columns, with `fill(a row of the source, that row of the result)`, which starts
// as zeros.
template <class Fill>
Weight with_rows_remade(const Weight& source, int64_t cols, Fill fill) {
  const auto read = [=](int64_t first, std::span<std::byte> out) {
    const int64_t rows = std::ssize(out) / (cols * int64_t{sizeof(float)});
    std::vector<float> from(rows * source.cols), to(rows * cols);
    source.decode_rows(first, from);
    for (int64_t row = 0; row < rows; ++row) fill(&from[row * source.cols], &to[row * cols]);
    std::ranges::copy(std::as_bytes(std::span(to)), out.begin());
  };
  return {.name = source.name, .rows = source.rows, .cols = cols, .read = read};
}

template <class Edit>
WeightChanges edit_changes(const Weight& source, Edit edit) {
  WeightChanges edited;
  for (const auto& change : source.changes) {
    WeightChange copy = *change;
    edit(copy);
    edited.push_back(std::make_shared<const WeightChange>(std::move(copy)));
  }
  return edited;
}

// `changes` has one adapter's for each part, or null.
WeightChange concat_of_adapter(const std::vector<Weight>& parts,
                               const std::vector<const WeightChange*>& changes) {
  WeightChange whole;
  std::map<const Weight*, int64_t> first_ranks;
  std::vector<Weight> downs, ups;
  int64_t rank = 0;
  for (const WeightChange* change : changes) {
    if (!change) continue;
    whole.adapter = change->adapter;
    whole.modules.insert(whole.modules.end(), change->modules.begin(), change->modules.end());
    if (!first_ranks.emplace(change->down.get(), rank).second) continue;
    downs.push_back(*change->down);
    rank += change->down->rows;
    whole.down = change->down;
  }
  if (downs.size() > 1) whole.down = std::make_shared<Weight>(concat_rows(downs[0].name, downs));
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!changes[i]) {
      const auto zeros = [](int64_t, std::span<std::byte> out) {
        std::ranges::fill(out, std::byte{});
      };
      ups.push_back({.rows = parts[i].rows, .cols = rank, .read = zeros});
      continue;
    }
    const Weight& up = changes[i]->up;
    whole.up.name = up.name;
    const int64_t first = first_ranks.at(changes[i]->down.get()), count = up.cols;
    ups.push_back(with_rows_remade(
        up, rank, [=](const float* from, float* to) { std::copy_n(from, count, to + first); }));
  }
  whole.up = concat_rows(whole.up.name, std::move(ups));
  return whole;
}

}  // namespace

WeightChanges with_rows_viewed(const Weight& source,
                               const std::function<Weight(const Weight&)>& view) {
  return edit_changes(source, [&](WeightChange& change) { change.up = view(change.up); });
}

WeightChanges with_cols_viewed(const Weight& source,
                               const std::function<Weight(const Weight&)>& view) {
  return edit_changes(source, [&](WeightChange& change) {
    change.down = std::make_shared<const Weight>(view(*change.down));
  });
}

WeightChanges with_cols_sorted(const Weight& source, const ColumnOrder& order) {
  return with_cols_viewed(source, [&](const Weight& down) {
    return with_rows_remade(down, down.cols, [order](const float* from, float* to) {
      for (const int32_t input : *order) *to++ = from[input];
    });
  });
}

WeightChanges concat_changes(const std::vector<Weight>& parts) {
  std::map<int, std::vector<const WeightChange*>> by_adapter;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const auto& change : parts[i].changes) {
      by_adapter.try_emplace(change->adapter, parts.size()).first->second[i] = change.get();
    }
  }
  WeightChanges whole;
  for (const auto& [adapter, changes] : by_adapter) {
    whole.push_back(std::make_shared<const WeightChange>(concat_of_adapter(parts, changes)));
  }
  return whole;
}

}  // namespace lanner
