// Attention for a large batch of decodes. Reads each key and value once, and is bound by that.
//
// A job is one row and KV head. The tiles of all jobs are laid end to end, and each team of warps
// takes an equal stretch, so all finish together however long the sequences are. A team has a warp
// for each octet of a KV head's queries. Warps wait for no other: each has a ring of its own in
// shared memory, which runs ahead into the next job. The last to finish part of a job adds up its
// parts.

#include <cmath>

#include "backends/cuda/kernels/attention/e4m3_strand.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMostRuns = 2048;
constexpr int most_warps(int size) { return size <= 128 ? 12 : 8; }

struct Batch {
  RowAttention task;
  int first, count;  // of the runs
  int team_warps, least_tiles;

  LANNER_DEVICE int row_of(int run) const {
    return task.runs.list ? task.runs.list[first + run].first_row : first + run;
  }
};

// A tile of a job.
template <int TileKeys>
struct Place {
  int run, kv_head, tile, row;
  KeyRange keys;

  LANNER_DEVICE int first_tile() const { return keys.first / TileKeys; }
  LANNER_DEVICE int tiles() const { return ceil_div(keys.end, TileKeys) - first_tile(); }
  LANNER_DEVICE bool ends_job() const { return (tile + 1) * TileKeys >= keys.end; }

  LANNER_DEVICE void enter(const Batch& batch, int next_run) {
    const Attention& p = batch.task.attention;
    run = next_run, row = batch.row_of(run), kv_head = 0;
    keys = visible_keys(p, p.heads.rows[row]);
  }
  // There must be a next one.
  LANNER_DEVICE void advance(const Batch& batch) {
    if (!ends_job()) {
      ++tile;
      return;
    }
    if (++kv_head == batch.task.attention.heads.cache.heads) enter(batch, run + 1);
    tile = first_tile();
  }
};

// The block makes starts[i] the number of tiles, of one KV head, in the runs before i.
template <int TileKeys>
LANNER_DEVICE void count_tiles(const Batch& batch, int* starts) {
#pragma unroll 4
  for (int run = threadIdx.x; run < batch.count; run += blockDim.x) {
    Place<TileKeys> place;
    place.enter(batch, run);
    starts[run] = place.tiles();
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    const int each = ceil_div(batch.count, 32) | 1;  // odd, to spread over the banks
    const int first = lane_id() * each, end = min(first + each, batch.count);
    int own = 0;
    for (int run = first; run < end; ++run) own += starts[run];
    int before = inclusive_warp_scan(own) - own;
    for (int run = first; run < end; ++run) {
      const int tiles = starts[run];
      starts[run] = before, before += tiles;
    }
    if (lane_id() == 31) starts[batch.count] = before;
  }
  __syncthreads();
}

template <int TileKeys>
LANNER_DEVICE Place<TileKeys> find_place(const Batch& batch, const int* starts, int index) {
  const int heads = batch.task.attention.heads.cache.heads, wanted = index / heads;
  int run = 0;
  for (int step = kMostRuns / 2; step > 0; step /= 2) {
    if (run + step < batch.count && starts[run + step] <= wanted) run += step;
  }
  Place<TileKeys> place;
  place.enter(batch, run);
  index -= starts[run] * heads;
  place.kv_head = index / place.tiles();
  place.tile = place.first_tile() + index % place.tiles();
  return place;
}

// The parts of jobs that several teams share. A warp has two: of the job that it joins, and of the
// one that it starts and leaves unfinished.
template <int Size>
struct Parts {
  static constexpr int kFours = Size / 16 + 1;
  const Batch& batch;
  int member;   // within the team
  int queries;  // of its octet, or more

  // True if `softmax` now has the whole job, of which the teams `first` to `last` have parts.
  LANNER_DEVICE bool join(Softmax<Size>& softmax, int team, int first, int last) const {
    float4* own = part(team, team == first);
    const bool has_sums = lane_id() % 4 * 2 < queries;
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      const float* four = softmax.sums[i];
      if (has_sums) own[32 * i] = {four[0], four[1], four[2], four[3]};
    }
    own[32 * (kFours - 1)] = {softmax.largest, softmax.total};
    __threadfence();
    __syncwarp();
    unsigned* arrivals = batch.task.attention.heads.arrivals + first * batch.team_warps + member;
    const unsigned before = lane_id() == 0 ? atomicInc(arrivals, last - first) : 0;
    if (__shfl_sync(kAllLanes, before, 0) != last - first) return false;
    __threadfence();
    softmax = {};
#pragma unroll 1
    for (int from = first; from <= last; ++from)
      softmax.add(load(part(from, from == first), has_sums));
    return true;
  }

  LANNER_DEVICE float4* part(int team, bool starts_job) const {
    const int index = (team * batch.team_warps + member) * 2 + starts_job;
    return reinterpret_cast<float4*>(batch.task.partials) + index * kFours * 32 + lane_id();
  }
  static LANNER_DEVICE Softmax<Size> load(const float4* from, bool has_sums) {
    const float4 scale = __ldcg(from + 32 * (kFours - 1));
    Softmax<Size> softmax{scale.x, scale.y};
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      const float4 x = has_sums ? __ldcg(from + 32 * i) : float4{};
      float* four = softmax.sums[i];
      four[0] = x.x, four[1] = x.y, four[2] = x.z, four[3] = x.w;
    }
    return softmax;
  }
};

// A warp's tiles on their way.
template <int Size, Reading R>
class StagedRing {
 public:
  static constexpr int kStages = 2;
  using Tile = StagedTile<Size, R>;

  // Keys that are not fetched weigh nothing, but must be finite.
  LANNER_DEVICE void clear() {
    for (int i = lane_id(); i < sizeof(tiles_) / 16; i += 32) {
      reinterpret_cast<uint4*>(tiles_)[i] = {};
    }
    __syncwarp();
  }
  // Each turn calls this, with no keys if there are none left.
  LANNER_DEVICE void fetch(unsigned turn, const CachedTile<Size, R>& from, int keys) {
    if (keys > 0) tiles_[turn % kStages].template fetch<32, true>(from, keys);
    commit_copies();
  }
  LANNER_DEVICE const Tile& wait(unsigned turn) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    return tiles_[turn % kStages];
  }

 private:
  Tile tiles_[kStages];
};

template <int Size, Reading R, class Ring>
LANNER_DEVICE void attend(const Batch& batch, Stamp stamp) {
  constexpr bool kIsE4m3 = std::is_same_v<Ring, E4m3Ring<Size>>;
  constexpr int kTileKeys = Strand<Size, R>::kTileKeys;
  extern __shared__ __align__(128) uint8_t memory[];
  __shared__ int starts[kMostRuns + 1];
  const Attention& p = batch.task.attention;
  const KvCache& cache = p.heads.cache;
  if (!batch.task.before_tiles) let_next_kernel_start();
  count_tiles<kTileKeys>(batch, starts);

  const int warp = warp_id(), member = warp % batch.team_warps;
  const int team = warp / batch.team_warps * gridDim.x + blockIdx.x;
  const int teams = blockDim.x / 32 / batch.team_warps * gridDim.x;
  const int total = starts[batch.count] * cache.heads;
  const int stretch = max(ceil_div(total, teams), batch.least_tiles);
  const int first = team * stretch, end = min(first + stretch, total);
  if (first >= end) return;
  Place<kTileKeys> at = find_place<kTileKeys>(batch, starts, first), ahead = at;
  const auto block_ahead = [&] {
    return block_of(cache, p.heads.rows[ahead.row], ahead.tile * kTileKeys, ahead.kv_head);
  };
  int64_t block = block_ahead();
  auto& ring = reinterpret_cast<Ring*>(memory)[warp];
  ring.clear();
  const auto fetch = [&](unsigned index) {
    ring.fetch(index - first, {cache, block, ahead.tile},
               index < end ? ahead.keys.end - ahead.tile * kTileKeys : 0);
    if (index + 1 >= end) return;
    ahead.advance(batch);
    block = block_ahead();
  };
  wait_for_inputs(stamp);
  let_next_kernel_start();
#pragma unroll 1
  for (int i = 0; i < Ring::kStages; ++i) fetch(first + i);

  const int group = p.heads.query_heads / cache.heads, own = member * kOctet + lane_id() / 4;
  const bool plain = has_plain_scores(p);
  for (unsigned index = first;; at.advance(batch)) {
    const int head = at.kv_head * group + min(own, group - 1);  // spare lanes repeat the last
    const int job_start = index - (at.tile - at.first_tile());
    HeldQuery<Size> query;
    query.load(p.heads, at.row, head);
    if (kIsE4m3 && own >= group) query = {};  // zeros take less power
    const auto for_each_tile = [&](auto add) {
      for (;; ++at.tile) {
        add(ring.wait(index - first), at.tile * kTileKeys);
        __syncwarp();
        fetch(index + Ring::kStages);
        if (++index == end || at.ends_job()) break;
      }
    };
    Softmax<Size> softmax;
    if constexpr (kIsE4m3) {
      E4m3Strand<Size> sums(query, p.scale * kLog2E);
      for_each_tile([&](const auto& tile, int key) {
        sums.add_tile(tile, {at.keys.first - key, at.keys.end - key});
      });
      softmax = sums.finish();
    } else {
      Strand<Size, R> sums;
      for_each_tile([&](const auto& tile, int first_key) {
        sums.add_tile(
            tile, [&](int, int i) { return query.pieces[i]; },
            [&](int, auto for_each_key) {
              score_tile(p, plain, at.keys, first_key, for_each_key, [&](float dot, int key) {
                return full_score(p, dot, p.heads.rows[at.row], at.row,
                                  p.slopes ? p.slopes[head] : 0, key);
              });
            });
      });
      sums.finish();
      softmax = sums.octets[0];
    }
    const int job_end = job_start + at.tiles();
    if ((job_start >= first && job_end <= end) ||
        Parts<Size>{batch, member, group - member * kOctet}.join(softmax, team, job_start / stretch,
                                                                 (job_end - 1) / stretch)) {
      softmax.store(p, own < group ? at.row : -1, head);
    }
    if (index == end) return;
  }
}

template <int Size, Reading R>
__global__ void __launch_bounds__(most_warps(Size) * 32, 1)
    attend_kernel(const __grid_constant__ Batch batch, Stamp stamp) {
  attend<Size, R, StagedRing<Size, R>>(batch, stamp);
}

template <int Size>
__global__ void __launch_bounds__(most_warps(Size) * 32, 1)
    attend_e4m3_kernel(const __grid_constant__ Batch batch, Stamp stamp) {
#ifdef LANNER_HOPPER
  attend<Size, Reading::Fp8, E4m3Ring<Size>>(batch, stamp);
#endif
}

int most_keys(const RowAttention& task) {
  const int window = task.attention.window;
  return window ? std::min(window, task.longest) : task.longest;
}

struct BatchKernel {
  void (*function)(Batch, Stamp) = nullptr;
  int team_warps = 0, warps = 0, warp_bytes = 0, tile_keys = 0;
};

// It has no warps if there is none for these heads.
BatchKernel kernel_for(const Card& card, const Attention& p) {
  const Heads& heads = p.heads;
  BatchKernel kernel;
  with_head_size(heads.cache.size, [&](auto size) {
    with_reading(heads.cache.type, [&](auto reading) {
      constexpr int kSize = decltype(size)::value;
      constexpr Reading kReading = decltype(reading)::value;
      if constexpr (kSize <= 256 && kReading != Reading::Converted) {
        const bool e4m3 = kReading == Reading::Fp8 && card.hopper && has_plain_scores(p);
        const int bytes = e4m3 ? sizeof(E4m3Ring<kSize>) : sizeof(StagedRing<kSize, kReading>);
        const int team = ceil_div(heads.query_heads / heads.cache.heads, kOctet);
        const int room = std::min({(card.shared_bytes - 4 * kMostRuns - 256) / bytes,
                                   most_warps(kSize), kMostArrivals / card.multiprocessors});
        kernel = {e4m3 ? attend_e4m3_kernel<kSize> : attend_kernel<kSize, kReading>, team,
                  room / team * team, bytes, TileShape<kSize, kReading>::kKeys};
      }
    });
  });
  return kernel;
}

}  // namespace

bool suits_batch_attention(const Queue& queue, const RowAttention& task, bool beside_tiles) {
  const Attention& p = task.attention;
  const KvCache& cache = p.heads.cache;
  // Where a job is cut depends on the other rows.
  if (queue.deterministic() || task.runs.most_rows > 1) return false;
  const BatchKernel kernel = kernel_for(queue.card(), p);
  if (kernel.warps < 4) return false;
  const int64_t jobs =
      task.runs.count * cache.heads * kernel.team_warps / queue.card().multiprocessors;
  const int keys = most_keys(task);
  // Fewer and shorter jobs do not make up for the launch that readies their queries.
  return jobs >= 6 ||
         (jobs >= 1 &&
          (beside_tiles || jobs * keys * cache.size * element_bytes(cache.type) >= 1000000));
}

void launch_batch_attention(Queue& queue, const RowAttention& task, const Work& work) {
  const Heads& heads = task.attention.heads;
  const BatchKernel kernel = kernel_for(queue.card(), task.attention);
  // So that an int counts the tiles.
  const int most = std::clamp((1 << 30) / (task.longest / kernel.tile_keys + 1) / heads.cache.heads,
                              1, kMostRuns);
  // One warp adds up a job's parts, so they should be about as few as a stretch has tiles.
  const int least_tiles =
      std::max(4, static_cast<int>(std::sqrt(most_keys(task) / kernel.tile_keys / 2)));
  // Products beside it run in pairs of blocks, which a lone multiprocessor would be of no use to.
  const bool in_pairs = queue.card().hopper && !task.before_tiles &&
                        queue.multiprocessors() < queue.card().multiprocessors;
  for (int first = 0; first < task.runs.count; first += most) {
    queue.launch(
        kernel.function,
        {.blocks = dim3(queue.multiprocessors()),
         .threads = kernel.warps * 32,
         .shared_bytes = kernel.warps * kernel.warp_bytes,
         .cluster = in_pairs ? 2 : 1},
        Batch{task, first, std::min(most, task.runs.count - first), kernel.team_warps, least_tiles},
        first == 0 ? work : Work{work.name});
  }
}

}  // namespace lanner::cuda
