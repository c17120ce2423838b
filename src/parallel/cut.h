#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "program/program.h"

namespace lanner {

struct Portion {
  int first, count;
};

// Things that are dealt out among ranks: heads, an MLP's columns, or experts.
struct Cut {
  std::string_view what;
  int count;
  int width = 1;  // columns in each
  int unit = 1;   // this many make a whole number of quantization blocks
  int group = 1;  // this many share a KV head; a rank gets whole groups, or part of just one
  // A shared expert is small, so rank 0 takes one that has too few blocks to go round.
  bool may_stay_whole = false;

  int most_ranks() const;
  // Where groups cannot be dealt evenly, rank 0 gets the fewest, since it also has the head.
  Portion portion(int rank, int ranks) const;
};

// The op that writes each buffer of a program.
class Writers {
 public:
  explicit Writers(const Program& program);

  const Op& of(Value value) const { return *ops_[value.buffer]; }
  // Null unless an op of this kind writes exactly `value`.
  template <class Kind>
  const Kind* as(Value value) const {
    const Kind* op = std::get_if<Kind>(ops_[value.buffer]);
    return op && op->out == value ? op : nullptr;
  }

 private:
  std::vector<const Op*> ops_;
};

// For an op of an unfused program that is a sum over things which ranks can work out apart:
// Experts, or the Linear that ends attention, a recurrent layer or an MLP.
std::optional<Cut> find_cut(const Program& program, const Writers& writers, const Op& op);

// Throws, naming the numbers that fit, unless every cut has something for each rank.
void check_cuts(const Program& program, int ranks);

}  // namespace lanner
