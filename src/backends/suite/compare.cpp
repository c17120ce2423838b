#include "backends/suite/compare.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"

namespace lanner::suite {
namespace {

constexpr int kShown = 3;
// A column's error may be this many times the typical one that the tolerance allows.
constexpr double kColumnSpread = 6;
// For a logprob from identical logits, whose exponentials may be summed in any order.
constexpr double kLogprobTolerance = 1e-4;

bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
}

double root_mean_square(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

// "0-15, 32, 48-63": the pattern of a fault often names its cause.
std::string ranges(std::span<const int> sorted) {
  std::string text;
  for (size_t first = 0, shown = 0; first < sorted.size(); ++shown) {
    if (shown == 10) return text + ", ...";
    size_t last = first;
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    text += str("{}{}", first == 0 ? "" : ", ", sorted[first]);
    if (last > first) text += str("-{}", sorted[last]);
    first = last + 1;
  }
  return text;
}

struct RowCheck {
  double error = 0;
  std::vector<int> bad_columns;
};

// A tolerance of 0 asks for the same bits.
RowCheck check_row(std::span<const float> got, std::span<const float> expected, double tolerance) {
  const double typical = root_mean_square(expected) + 1e-30;
  double squares = 0;
  for (size_t i = 0; i < got.size(); ++i) squares += std::pow(double{got[i]} - expected[i], 2);
  RowCheck check{std::sqrt(squares / static_cast<double>(got.size())) / typical};
  const bool row_fails = !(check.error <= tolerance);
  for (int i = 0; i < std::ssize(got); ++i) {
    const double allowed =
        tolerance * (row_fails ? typical : kColumnSpread * (typical + std::abs(expected[i])));
    const bool good =
        tolerance == 0 ? same_bits(got[i], expected[i]) : std::abs(got[i] - expected[i]) <= allowed;
    if (!good) check.bad_columns.push_back(i);
  }
  return check;
}

std::string describe_row(Place place, const Trace::Row& got, const Trace::Row& expected,
                         const RowCheck& check) {
  std::string text =
      str("    step {} row {} of {} (sequence {}, position {}): error {:.3g}; {} bad columns: {}\n "
          "    ",
          got.step, got.row, got.step_rows, place.sequence, place.position, check.error,
          check.bad_columns.size(), ranges(check.bad_columns));
  for (size_t i = 0; i < std::min<size_t>(4, check.bad_columns.size()); ++i) {
    const int column = check.bad_columns[i];
    text += str(" [{}] got {} expected {};", column, got.values[column], expected.values[column]);
  }
  return text + "\n";
}

void compare_values(const Trace& got, const Trace& expected, double tolerance, Comparison& out) {
  for (const auto& [name, rows] : got.values) {
    std::map<std::pair<int, int>, std::vector<int>> bad_rows;  // by step and its rows
    std::string details;
    int count = 0;
    double worst = 0;
    for (const auto& [place, row] : rows) {
      const Trace::Row& wanted = expected.values.at(name).at(place);
      const RowCheck check = check_row(row.values, wanted.values, tolerance);
      if (check.error > worst || std::isnan(check.error)) worst = check.error;
      if (check.bad_columns.empty()) continue;
      // The first bad row of a step, since steps of different sizes take different kernels.
      auto& in_step = bad_rows[{row.step, row.step_rows}];
      if (in_step.empty() && bad_rows.size() <= kShown) {
        details += describe_row(place, row, wanted, check);
      }
      in_step.push_back(row.row);
      ++count;
    }
    out.worst = std::max(out.worst, worst);
    if (count == 0) continue;
    out.faults +=
        str("  {} (width {}): {} of {} rows are wrong; worst error {:.3g}, allowed {:.3g}\n", name,
            rows.begin()->second.values.size(), count, rows.size(), worst, tolerance);
    out.faults += "    bad rows:";
    int shown = 0;
    for (auto& [step, indices] : bad_rows) {
      if (++shown > 12) break;
      std::ranges::sort(indices);
      out.faults += str(" step {} of {} rows: {};", step.first, step.second, ranges(indices));
    }
    out.faults += "\n" + details;
  }
}

std::string describe_output(const OutputResult& output) {
  std::string text = str("token {}, logprob {}", output.token, output.logprob);
  for (const TokenLogprob& entry : output.top) text += str(" ({}: {})", entry.token, entry.logprob);
  return text;
}

template <class Agree>
std::string compare_results(const Trace& got, const Trace& expected, const Agree& agree) {
  std::string details;
  int count = 0;
  for (const auto& [place, wanted] : expected.results) {
    const Trace::Result& found = got.results.at(place);
    if (agree(place, found.output, wanted.output) || ++count > kShown) continue;
    details += str("    step {} (sequence {}, position {})\n      got      {}\n      expected {}\n",
                   found.step, place.sequence, place.position, describe_output(found.output),
                   describe_output(wanted.output));
  }
  if (count == 0) return "";
  return str("  {} of {} sampled or scored outputs are wrong\n{}", count, expected.results.size(),
             details);
}

template <class SameToken, class SameLogprob>
bool outputs_agree(const OutputResult& a, const OutputResult& b, const SameToken& same_token,
                   const SameLogprob& same_logprob) {
  const auto same = [&](TokenLogprob x, TokenLogprob y) {
    return same_token(x.token, y.token) && same_logprob(x.logprob, y.logprob);
  };
  return same({a.token, a.logprob}, {b.token, b.logprob}) && std::ranges::equal(a.top, b.top, same);
}

}  // namespace

Comparison compare(const Trace& got, const Trace& expected, double tolerance) {
  Comparison comparison;
  compare_values(got, expected, tolerance, comparison);
  const auto all_logits = expected.values.find("logits");
  comparison.faults += compare_results(got, expected, [&](Place place, auto& found, auto& wanted) {
    std::span<const float> logits;
    if (all_logits != expected.values.end()) logits = all_logits->second.at(place).values;
    const double slack = logits.empty() ? 0 : kColumnSpread * tolerance * root_mean_square(logits);
    const auto same_token = [&](Token a, Token b) {
      return a == b ||
             (a >= 0 && a < std::ssize(logits) && std::abs(logits[a] - logits[b]) < slack);
    };
    const auto same_logprob = [&](float a, float b) {
      return a == b || std::abs(a - b) <= slack + kLogprobTolerance;
    };
    // A token's own entry among the top ones must be its logprob exactly.
    const auto own = std::ranges::find(found.top, found.token, &TokenLogprob::token);
    return outputs_agree(found, wanted, same_token, same_logprob) &&
           (own == found.top.end() || own->logprob == found.logprob);
  });
  return comparison;
}

std::string compare_bits(const Trace& got, const Trace& expected) {
  Comparison comparison;
  compare_values(got, expected, 0, comparison);
  return comparison.faults + compare_results(got, expected, [](Place, auto& found, auto& wanted) {
           return outputs_agree(found, wanted, std::equal_to{}, same_bits);
         });
}

}  // namespace lanner::suite
