#pragma once

#include "checkpoint/checkpoint.h"

namespace lanner {

// Where an MLP's last matrix has its columns in another order, gives the MLP's hidden values that
// order, by moving the rows that make them. Nothing is then left to reorder at run time.
void fold_mlp_orders(Tensors& tensors);

}  // namespace lanner
