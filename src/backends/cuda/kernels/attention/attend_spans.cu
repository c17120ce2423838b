// Spreads attention by row over the card, and merges the spans. The merge is bound by its launch.

#include "backends/cuda/kernels/attention/spans.cuh"
#include "backends/cuda/kernels/attention/strands.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMergeWarps = 16;

// A block merges the spans of 64 elements of one head. Registers are capped since two products wait
// beside it: with 56, the 8B's next gate and up takes half as long again. To add them in order, as
// deterministic prefill does, it is one warp.
template <bool InOrder>
__global__ void __maxnreg__(InOrder ? 96 : 40)
    merge_kernel(const __grid_constant__ SpanLaunch launch, Stamp stamp) {
  extern __shared__ float4 exchange[];
  const Attention& p = launch.task.attention;
  let_next_kernel_start();
  const int head = blockIdx.x, pair = blockIdx.y * 32 + lane_id();
  const int most_rows = launch.task.runs.most_rows, row = blockIdx.z % most_rows;
  const QueryTile run = launch.run_at(blockIdx.z / most_rows);
  if (row >= run.rows) return;
  const int spans = launch.cut(p.heads.rows[run.first_row], run.rows).spans;
  const float sink = sink_of(p, head);
  const float2* partials = launch.partial_of(blockIdx.z, head, 0);
  const int pairs = p.heads.cache.size / 2;
  wait_for_inputs(stamp);
  if (spans == 1) return;

  // Two weighted values, the largest score, and the sum.
  const auto merged = [](float4 a, float4 b) {
    const float largest = fmaxf(a.z, b.z), base = largest == -kInfinity ? 0 : largest;
    const float u = fast_exp2(a.z - base), v = fast_exp2(b.z - base);
    return float4{fmaf(a.x, u, b.x * v), fmaf(a.y, u, b.y * v), largest, fmaf(a.w, u, b.w * v)};
  };
  constexpr float4 kNothing = {0, 0, -kInfinity, 0};
  float4 state = kNothing;
  constexpr int kAtOnce = InOrder ? 17 : 4, kWarps = InOrder ? 1 : kMergeWarps;
  for (int first = threadIdx.x / 32 * kAtOnce; first < spans; first += kAtOnce * kWarps) {
    float4 parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      // No branch, so that the loads overlap.
      const float2* partial = partials + min(first + i, spans - 1) * (pairs + 1);
      const float2 y = __ldcg(partial + pair), scale = __ldcg(partial + pairs);
      parts[i] = first + i < spans ? float4{y.x, y.y, scale.x, scale.y} : kNothing;
    }
    if constexpr (InOrder) {
#pragma unroll
      for (const float4 part : parts) state = merged(state, part);
    } else {
      state = merged(state, merged(merged(parts[0], parts[1]), merged(parts[2], parts[3])));
    }
  }
  // Merging with nothing changes no bit, so warps that would have no span need not be launched.
  if (const int warps = blockDim.x / 32; !InOrder && warps > 1) {
    exchange[threadIdx.x] = state;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    const auto one = [&](int i) { return i < warps ? exchange[i * 32 + lane_id()] : kNothing; };
    const auto four = [&](int i) {
      return merged(merged(one(i), one(i + 1)), merged(one(i + 2), one(i + 3)));
    };
    state = merged(merged(four(0), four(4)), merged(four(8), four(12)));
  }
  const float factor = softmax_factor(sink, state.z, state.w);
  store_attended(p, run.first_row + row, head, 2 * pair, {state.x * factor, state.y * factor});
}

int blocks_for(const Heads& heads, int rows, int queries) {
  return heads.cache.heads * ceil_div(rows * heads.query_heads / heads.cache.heads, queries);
}

// A deterministic row is split as if it were alone, but later and less, in case it is not.
Spread fixed_spread(const Card& card, const Heads& heads) {
  return {std::clamp(2 * card.multiprocessors / blocks_for(heads, 1, kOctet), 1, 128), 4, 3};
}

void launch_spans(Queue& queue, const RowAttention& task, const Work& work) {
  const Heads& heads = task.attention.heads;
  const KvCache& cache = heads.cache;
  const Runs& runs = task.runs;
  const int resident = queue.card().multiprocessors * 2;
  // The kernel for lone rows prepares its own queries, and only from floats.
  const bool lone = runs.most_rows == 1 && !heads.queries.is_bf16;
  const int window =
      task.attention.causal && !task.attention.sees_spans ? task.attention.window : 0;
  const int rounding = (lone ? 1 : 2) * kRunRows - 1;  // see SpanLaunch::cut
  const int keys = window ? std::min(window + rounding, task.longest) : task.longest;

  const int octet_blocks = blocks_for(heads, runs.most_rows, kOctet);
  const int64_t all_rounds = int64_t{octet_blocks} * runs.count * round_count(keys, cache.size);
  // A second octet halves the reads but makes a block slower to start and end.
  const bool two_octets = octet_blocks > cache.heads && all_rounds >= 16 * resident;
  const bool crowded = octet_blocks * runs.count > resident;
  const SpanKernel kernel = lone ? row_kernel(cache, crowded) : run_kernel(cache, two_octets);
  const int blocks = blocks_for(heads, runs.most_rows, kernel.queries);
  const Spread spread = queue.deterministic()
                            ? fixed_spread(queue.card(), heads)
                            : Spread{std::clamp(resident / blocks / runs.count, 1, 128), 2, 1};
  const int spans = span_count(keys, cache.size, spread);

  const int runs_at_once = spans == 1 ? 1 << 15 : kAttentionSplits / spans / runs.most_rows;
  for (int first = 0; first < runs.count; first += runs_at_once) {
    const int count = std::min(runs_at_once, runs.count - first);
    const SpanLaunch launch{task, first, spread, spans};
    queue.launch(kernel.function, {dim3(blocks, spans, count), kernel.warps * 32}, launch,
                 first == 0 ? work : Work{work.name});
    if (spans > 1) {
      const bool in_order = queue.deterministic();
      const int threads = in_order ? 32 : 32 * std::min(ceil_div(spans, 4), kMergeWarps);
      const dim3 pieces(heads.query_heads, cache.size / 64, count * runs.most_rows);
      queue.launch(in_order ? merge_kernel<true> : merge_kernel<false>,
                   {pieces, threads, threads * 16}, launch, {"attention merge"});
    }
  }
}

}  // namespace

void launch_row_attention(Queue& queue, const RowAttention& task, const Work& work) {
  const Attention& p = task.attention;
  RowAttention others = task, prompts = task;
  others.runs.count -= task.runs.of_prompts;
  if (others.runs.count > 0) launch_spans(queue, others, work);
  if (task.runs.of_prompts == 0) return;
  prompts.runs = {task.runs.list + others.runs.count, task.runs.of_prompts, kRunRows};
  const Work rest = others.runs.count > 0 ? Work{work.name} : work;
  if (p.heads.cache.type == KvType::BF16 && p.heads.cache.size <= 256 && has_plain_scores(p)) {
    launch_prompt_runs(queue, {prompts, 0, fixed_spread(queue.card(), p.heads)}, prompts.runs.count,
                       rest);
  } else {
    launch_spans(queue, prompts, rest);
  }
}

}  // namespace lanner::cuda
