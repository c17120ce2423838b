#include "program/prune.h"

#include <algorithm>
#include "program/op_description.h"

namespace lanner {
namespace {

// Keeps the items that `ids` point at, in order, and updates the ids.
template <class Item>
void keep_named(std::vector<Item>& items, const std::vector<int32_t*>& ids) {
  std::vector<int32_t> new_ids(items.size(), -1);
  for (const int32_t* id : ids) new_ids[*id] = 0;
  std::vector<Item> kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (new_ids[i] < 0) continue;
    new_ids[i] = static_cast<int32_t>(kept.size());
    kept.push_back(std::move(items[i]));
  }
  for (int32_t* id : ids) *id = new_ids[*id];
  items = std::move(kept);
}

}  // namespace

void prune(Program& program) {
  std::vector<BufferId*> buffers;
  for (NamedValue& output : program.outputs) buffers.push_back(&output.value.buffer);
  if (program.logits) buffers.push_back(&program.logits->buffer);
  for (Value& logits : program.draft_logits) buffers.push_back(&logits.buffer);

  std::vector<bool> needed(program.buffers.size());
  for (const BufferId* buffer : buffers) needed[*buffer] = true;
  std::vector<Op> kept;
  for (auto op = program.ops.rbegin(); op != program.ops.rend(); ++op) {
    const OpDescription description = describe_op(*op);
    if (!description.has_effect && !needed[description.written->buffer]) continue;
    for (const Value value : description.reads) needed[value.buffer] = true;
    kept.push_back(std::move(*op));
  }
  std::ranges::reverse(kept);
  program.ops = std::move(kept);

  std::vector<WeightId*> weights;
  for (NamedValue& input : program.inputs) buffers.push_back(&input.value.buffer);
  for (Op& op : program.ops) {
    const OpFields fields = fields_of(op);
    for (Value* value : fields.reads) buffers.push_back(&value->buffer);
    if (fields.written) buffers.push_back(&fields.written->buffer);
    weights.insert(weights.end(), fields.weights.begin(), fields.weights.end());
  }
  keep_named(program.buffers, buffers);
  keep_named(program.weights, weights);
}

}  // namespace lanner
