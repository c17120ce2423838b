#include "engine/load/format_totals.h"

#include <set>

#include "program/builder/builder.h"
#include "program/op_description.h"

namespace lanner {

// A device sizes whole programs, so each format gets one that only uses its matrices and tables.
std::map<std::string, FormatTotals> total_by_format(const Program& program, const Device& device,
                                                    bool compact_weights) {
  std::vector<std::set<WeightRole>> roles(program.weights.size());
  for (const Op& op : program.ops) {
    const OpDescription description = describe_op(op);
    // A draft head's ops come last, and its weights are not counted as the model's.
    if (description.written && program.buffers[description.written->buffer].in_head) break;
    for (const WeightUse& use : description.weights) roles[use.id].insert(use.role);
  }
  std::map<std::string, FormatTotals> totals;
  std::map<std::string, Builder> users;
  for (size_t i = 0; i < roles.size(); ++i) {
    if (roles[i].empty()) continue;
    const Weight& weight = program.weights[i];
    const std::string name = weight.encoding().name();
    FormatTotals& total = totals[name];
    total.parameters += weight.rows * weight.cols;
    total.bytes += weight.bytes();
    const bool is_matrix = roles[i].contains(WeightRole::Matrix);
    const bool is_table = roles[i].contains(WeightRole::Table);
    if (!is_matrix && !is_table) {
      total.device_bytes += bytes_for(Format::F32, weight.rows * weight.cols);
      continue;
    }
    Builder& user = users[name];
    const WeightId id = user.weight(weight);
    const Value x = is_table ? user.embed(id) : user.input("x", static_cast<int>(weight.cols));
    user.output("y", (is_matrix ? user.linear(x, {id}) : x).columns(0, 1));
  }
  const Limits limits{.rows = 1,
                      .sequences = 1,
                      .outputs = 1,
                      .context = 1,
                      .kv_type = device.info().kv_type,
                      .compact_weights = compact_weights};
  for (auto& [name, user] : users) {
    totals[name].device_bytes +=
        device.size(std::move(user).finish(), limits).footprint.weight_bytes;
  }
  return totals;
}

}  // namespace lanner
