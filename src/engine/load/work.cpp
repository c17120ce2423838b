#include "engine/load/work.h"

#include <algorithm>
#include <cmath>
#include "program/op_description.h"

namespace lanner {
namespace {

double visible_keys(const CacheRead& read, int position) {
  return read.window > 0 ? std::min(read.window, position + 1) : position + 1;
}

}  // namespace

double decode_bytes(const Program& program, KvType kv_type, int batch, int position, int pass) {
  double bytes = 0;
  for (const Op& op : ops_of_pass(program, pass)) {
    const OpDescription description = describe_op(op);
    for (const WeightUse& use : description.weights) {
      if (use.role != WeightRole::Matrix) continue;
      bytes += program.weights[use.id].bytes() * (1 - std::pow(1 - use.share, batch));
    }
    if (const auto& read = description.cache_read) {
      const Cache& cache = program.caches[read->cache];
      bytes += batch * visible_keys(*read, position) * cache.heads *
               (cache.key_size + cache.value_size) * element_bytes(kv_type);
    }
  }
  return bytes;
}

double prefill_operations(const Program& program, int first, int rows, int pass) {
  double products = 0;
  for (const Op& op : ops_of_pass(program, pass)) {
    const OpDescription description = describe_op(op);
    if (!description.written) continue;
    const int own_rows = program.buffers[description.written->buffer].rows == Rows::All ? rows : 1;
    for (const WeightUse& use : description.weights) {
      const Weight& weight = program.weights[use.id];
      if (use.role == WeightRole::Matrix)
        products += use.share * own_rows * weight.rows * weight.cols;
    }
    if (const auto& read = description.cache_read) {
      const Cache& cache = program.caches[read->cache];
      for (int position = first + rows - own_rows; position < first + rows; ++position) {
        products +=
            visible_keys(*read, position) * read->heads * (cache.key_size + cache.value_size);
      }
    }
  }
  return 2 * products;
}

}  // namespace lanner
