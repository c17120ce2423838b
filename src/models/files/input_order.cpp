#include "models/files/input_order.h"

#include "quant/views.h"
#include "quant/weight_change.h"

namespace lanner {

void fold_mlp_orders(Tensors& tensors) {
  constexpr std::string_view kDown = "down_proj.weight";
  for (auto& [name, down] : tensors) {
    const bool is_mlp = name.find(".mlp.") != name.npos || name.find("expert") != name.npos;
    if (!down.order || !is_mlp || !name.ends_with(kDown)) continue;
    const std::string prefix = name.substr(0, name.size() - kDown.size());
    const int64_t hidden = down.cols;
    std::vector<Weight*> makers;
    bool all_fit = true;
    for (const std::string_view part : {"gate_proj", "up_proj", "gate_up_proj"}) {
      const int64_t outputs = part == "gate_up_proj" ? 2 * hidden : hidden;
      for (const std::string_view kind : {".weight", ".bias"}) {
        const auto found = tensors.find(prefix + std::string(part).append(kind));
        if (found == tensors.end()) continue;
        Weight& maker = found->second;
        all_fit &=
            kind == ".bias" ? maker.rows == 1 && maker.cols == outputs : maker.rows == outputs;
        makers.push_back(&maker);
      }
    }
    if (makers.empty() || !all_fit) continue;
    const auto source_row = [order = down.order, hidden](int64_t row) {
      return row / hidden * hidden + (*order)[row % hidden];
    };
    for (Weight* maker : makers) {
      *maker = maker->rows > 1
                   ? gather_rows(*maker, maker->rows, source_row)
                   : reshape(gather_rows(reshape(*maker, 1), maker->cols, source_row), maker->cols);
    }
    down.changes = with_cols_sorted(down, down.order);
    down.order = nullptr;
  }
}

}  // namespace lanner
