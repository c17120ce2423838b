#include "backends/common/hosted_experts.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/log.h"
#include "base/os/process.h"
#include "base/sizes.h"
#include "program/noise.h"

namespace lanner {
namespace {

// A piece has to fill the card with work, and the card holds five times its bytes.
constexpr int64_t kStreamedPieceBytes = 36 << 20;
constexpr int kLeastPiecesOfStack = 8;
// A smaller step leaves many experts unread, and a streamed one would still carry them all.
constexpr int kLeastRowsToStream = 32;
constexpr int kNeverStreams = std::numeric_limits<int>::max();

std::optional<int> rows_from_environment() {
  const std::string text = environment_variable("LANNER_STREAM_ROWS");
  if (text.empty()) return std::nullopt;
  int rows = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), rows);
  if (error != std::errc() || end != text.data() + text.size() || rows < 0) {
    fail("LANNER_STREAM_ROWS must be a number of tokens, or 0 for never, not \"{}\"", text);
  }
  return rows;
}

const Experts* as_hosted(const Op& op) {
  const auto* experts = std::get_if<Experts>(&op);
  return experts && experts->hosted ? experts : nullptr;
}

// Random logits spread the rows over all experts, as a prompt does. The first run touches memory.
double host_seconds(const Experts& op, int rows) {
  int64_t width = 0;
  for (const Value value : op.hosted->in) width += value.width;
  std::vector<float> in(rows * width), out(int64_t{rows} * op.out.width);
  for (size_t i = 0; i < in.size(); ++i) in[i] = static_cast<float>(mix_bits(i) >> 40) * 0x1p-24F;
  return least_seconds(2, [&] { op.hosted->host->run({}, rows, in, out); });
}

int rows_that_take(const Experts& op, double seconds, int most_rows) {
  double before = 0;
  for (int rows = kLeastRowsToStream; rows <= most_rows; rows *= 2) {
    const double taken = host_seconds(op, rows);
    if (taken > seconds) {
      const double between = (1 + (seconds - before) / (taken - before)) / 2 * rows;
      return round_up(static_cast<int>(between), kLeastRowsToStream);
    }
    before = taken;
  }
  return kNeverStreams;
}

}  // namespace

HostedStack::HostedStack(const Program& program, const Experts& op, bool is_down)
    : host(op.hosted->host),
      first_part(is_down ? ExpertHost::kDown : ExpertHost::kGate),
      sources(op.up && !is_down ? 2 : 1),
      encoding(program.weights[(is_down ? op.down : op.gate).weight].encoding()),
      rows(static_cast<int>(program.weights[(is_down ? op.down : op.gate).weight].rows /
                            op.experts)),
      columns(static_cast<int>(program.weights[(is_down ? op.down : op.gate).weight].cols)),
      layout(encoding, columns),
      experts(op.experts),
      experts_in_piece(1),
      kind(program.buffers[op.out.buffer].rows),
      pass(program.buffers[op.out.buffer].pass) {
  experts_in_piece = static_cast<int>(std::clamp<int64_t>(
      kStreamedPieceBytes / most_piece_bytes(), 1, ceil_div(experts, kLeastPiecesOfStack)));
}

int64_t HostedStack::most_piece_rows() const {
  return int64_t{sources} * experts_in_piece * round_up(rows, kMostPaddedRows);
}

std::vector<HostedStack> hosted_stacks(const Program& program) {
  std::vector<HostedStack> stacks;
  for (const Op& op : program.ops) {
    const Experts* experts = as_hosted(op);
    if (!experts) continue;
    stacks.emplace_back(program, *experts, false);
    stacks.emplace_back(program, *experts, true);
  }
  return stacks;
}

std::vector<std::span<const std::byte>> host_allocations(std::span<const HostedStack> stacks) {
  std::vector<std::span<const std::byte>> allocations;
  for (const HostedStack& stack : stacks) {
    const std::span<const std::byte> next = stack.matrix(0).allocation;
    if (allocations.empty() || allocations.back().data() != next.data()) {
      allocations.push_back(next);
    }
  }
  return allocations;
}

std::vector<ExpertPiece> pieces_of_step(std::span<const HostedStack> stacks, int pass,
                                        bool streams_all, bool streams_picked) {
  std::vector<ExpertPiece> pieces;
  for (const HostedStack& stack : stacks) {
    if (stack.pass != pass || !(stack.kind == Rows::All ? streams_all : streams_picked)) continue;
    for (int first = 0; first < stack.experts; first += stack.experts_in_piece) {
      pieces.push_back({&stack, first, std::min(stack.experts_in_piece, stack.experts - first)});
    }
  }
  return pieces;
}

bool may_stream_experts() { return rows_from_environment() != 0; }

double least_seconds(int runs, const std::function<void()>& run) {
  double least = INFINITY;
  for (int i = 0; i < runs; ++i) {
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    least = std::min(least, taken.count());
  }
  return least;
}

int least_streamed_rows(const Program& program, const Limits& limits,
                        double link_bytes_per_second) {
  const Experts& op = *as_hosted(*std::ranges::find_if(program.ops, as_hosted));
  if (!op.hosted->host->runs_experts()) return 1;
  if (const std::optional<int> rows = rows_from_environment()) return *rows;
  double bytes = 0;
  for (const bool is_down : {false, true}) {
    const HostedStack stack(program, op, is_down);
    bytes += static_cast<double>(stack.expert_bytes() * stack.sources * stack.experts);
  }
  const int rows = rows_that_take(op, bytes / link_bytes_per_second, limits.rows);
  const std::string link = str("{:.1f} GB/s", link_bytes_per_second / 1e9);
  log_info(
      rows == kNeverStreams
          ? str("the CPU also runs its experts for prompts, since the link has only {}", link)
          : str("steps of {} tokens or more stream those experts to the GPU, at {}", rows, link));
  return rows;
}

}  // namespace lanner
