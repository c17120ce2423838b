#include <algorithm>

#include "backends/reference/pass.h"
#include "program/partner.h"

namespace lanner::reference {

void run(const Pass& pass, const Handoff& op) {
  const Matrix out = pass.matrix(op.out);
  if (out.rows == 0) return;
  std::vector<float> in;
  for (int r = 0; r < out.rows; ++r) {
    for (const Value value : op.in) {
      std::ranges::copy(pass.matrix(value)[r], std::back_inserter(in));
    }
  }
  op.partner->run(pass.step, out.rows, in, {out.data, static_cast<size_t>(out.rows) * out.width});
}

}  // namespace lanner::reference
