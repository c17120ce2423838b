#include "backends/cpu/products.h"

namespace lanner::cpu {
namespace {

// A task's inputs and sums should stay in the second cache, while each unpacked weight serves many
// rows. Row counts are multiples of both kinds of tile.
constexpr int kMaxTaskRows = 264, kMinTaskRows = 48, kRowMultiple = 12;
constexpr int kMaxPanelColumns = 64;
constexpr int kTaskSums = kMaxTaskRows * kMaxPanelColumns;

int task_columns(const Product& product) {
  return product.task_strips * product.weight->strip_rows();
}

int column_tasks(const Product& product) {
  return ceil_div(product.weight->rows(), task_columns(product));
}

// Returns the number of tasks. How the work is cut never changes a result.
int cut_tasks(const Pass& pass, std::span<Product> products) {
  int columns = 0;
  for (Product& product : products) {
    product.task_strips = product.weight->panel_strips();
    while (product.rows == 1 && product.task_strips > 1 &&
           product.task_strips * product.weight->strip_bytes() > kCosts.stream_task_bytes) {
      product.task_strips /= 2;
    }
    columns += column_tasks(product);
  }
  const int wanted_blocks = ceil_div(kCosts.tasks_per_thread * pass.pool.threads(), columns);
  int tasks = 0;
  for (Product& product : products) {
    const int blocks = std::max(ceil_div(product.rows, kMaxTaskRows),
                                std::min(wanted_blocks, ceil_div(product.rows, kMinTaskRows)));
    product.task_rows = round_up(ceil_div(product.rows, blocks), kRowMultiple);
    product.first_task = tasks;
    tasks += ceil_div(product.rows, product.task_rows) * column_tasks(product);
  }
  return tasks;
}

void run_task(const Kernels& kernels, const Product& product, int task, Carver scratch) {
  const int across = column_tasks(product);
  const int row = task / across * product.task_rows, strip = task % across * product.task_strips;
  const int rows = std::min(product.task_rows, product.rows - row),
            column = strip * product.weight->strip_rows();
  const auto sums_of = [&](const PackedMatrix& weight, const Inputs& inputs) -> FloatRows {
    float* sums = scratch.take<float>(rows * kMaxPanelColumns);
    const Strips strips = weight.strips(product.expert, strip);
    if (inputs.type == InputType::Int8) {
      kernels.multiply_quantized(strips, product.task_strips, inputs, product.first_row + row, rows,
                                 sums);
    } else {
      kernels.multiply_floats(strips, inputs, product.first_row + row, rows, sums);
    }
    return {sums, kernels.panel_strips * kernels.lanes};
  };
  Pointwise finish = product.finish.from(row, column);
  finish.in = sums_of(*product.weight, product.inputs);
  if (product.up) finish.up = sums_of(*product.up, product.inputs);
  if (product.remainders.data) finish.residual = sums_of(*product.weight, product.remainders);
  kernels.pointwise(finish, rows, std::min(task_columns(product), product.weight->rows() - column));
}

}  // namespace

int64_t input_bytes(InputType type, int64_t rows, int columns) {
  return rows * ceil_div(columns, kChunkGroups * kGroupColumns) * kChunkGroups * group_bytes(type);
}

int64_t product_thread_bytes(int columns) {
  return Carver::bytes<float>(std::max(columns, 2 * kTaskSums));
}

void prepare_row(const Pass& pass, int thread, const float* in, int width,
                 const std::optional<NormSpec>& norm, std::span<const Inputs> targets, int row) {
  if (norm) {
    float* normalized = pass.scratch(thread).take<float>(width);
    pass.kernels.normalize(pass.normalizer(*norm), in, width, normalized);
    in = normalized;
  }
  for (const Inputs& inputs : targets) pass.kernels.prepare_input(in, width, inputs, row);
}

void prepare_remainder(const Pass& pass, int thread, const float* in, int width,
                       const Inputs& rounded, const Inputs& remainders, int row) {
  float* lost = pass.scratch(thread).take<float>(width);
  for (int i = 0; i < width; ++i) {
    const auto* group = reinterpret_cast<const Int8Group*>(rounded.at(row, i / kGroupColumns));
    lost[i] = in[i] - group->scale * static_cast<float>(group->codes[i % kGroupColumns]);
  }
  pass.kernels.prepare_input(lost, width, remainders, row);
}

Work multiply(const Pass& pass, std::span<Product> products) {
  pass.pool.for_each(cut_tasks(pass, products), [&](int task, int thread) {
    const Product& product = std::ranges::upper_bound(products, task, {}, &Product::first_task)[-1];
    run_task(pass.kernels, product, task - product.first_task, pass.scratch(thread));
  });
  Work work;
  for (const Product& product : products) {
    const PackedMatrix& weight = *product.weight;
    const double rows = weight.rows() * (product.up ? 2.0 : 1.0);
    work.bytes += rows * static_cast<double>(weight.row_bytes());
    work.operations += 2 * rows * weight.columns() * product.rows;
  }
  return work;
}

}  // namespace lanner::cpu
