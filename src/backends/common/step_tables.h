#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "backends/common/kept_rows.h"
#include "backends/common/slot_words.h"
#include "base/sizes.h"
#include "program/limits.h"
#include "program/program.h"
#include "program/step.h"

// The tables that describe a step to a GPU. Each backend has the structs that its kernels read, and
// fills them with these.

namespace lanner {

// Throws if the step is larger than the limits.
void check_step(const Step& step, const Limits& limits);

// Whether the picked rows are all of the step's rows, in order.
bool picks_all_rows(const Step& step);

// The length of the longest sequence, or `least`, rounded up to a power of two so that consecutive
// steps can replay the same launches.
int length_bucket(const Step& step, int least);

// Of each round, and of the one that a step without rounds has.
inline size_t result_count(const Step& step) {
  return step.outputs.size() * std::max(step.rounds, 1);
}

bool checks_drafts(const Step& step);
// How many guesses follow this output's row, if it is the one before a draft; otherwise 0.
int guesses_after(const Step& step, size_t output);
// The slot's word that gets this output's guess in the first round; 0 in a step without rounds.
int guess_word(const Step& step, size_t output);

// Calls visit(sequence, row, position) for each row in order.
template <class Visit>
void for_each_row(const Step& step, const Visit& visit) {
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) {
      visit(sequence, sequence.first_row + i, sequence.position + i);
    }
  }
}

inline int token_type(const Step& step, int row) {
  return step.types.empty() ? 0 : step.types[row];
}

// The floats that the program reads of each row that has some.
int spliced_width(const Program& program);

// Whether any row has a RowDetails::span_end.
bool has_spans(const Step& step);

// How many of the `most` rows from `row` on come before the next span starts. Kernels take the
// span's end from the first row of a tile, and so a tile may leave a span but not enter one.
int rows_before_span(const Step& step, int row, int most);

// Consecutive rows of one sequence, which attention takes together.
struct PrefillTile {
  int first_row, rows, position;
};

// Cuts each sequence of more than `most_untiled_rows` into tiles. Those at the latest positions see
// the most keys, and come first so that the last to finish are short.
std::vector<PrefillTile> prefill_tiles(const Step& step, int most_untiled_rows, int tile_rows);

// The page tables of all cache groups go into one, as [page][group].
size_t page_entries(const Step& step);
int64_t most_page_entries(const Limits& limits, int page_tokens, size_t groups);

// `entry_of(group, page)` is what the kernels know a page by.
template <class Entry, class EntryOf>
void interleave_pages(const Step& step, std::span<Entry> table, const EntryOf& entry_of) {
  const size_t groups = step.pages.size();
  for (size_t group = 0; group < groups; ++group) {
    for (size_t i = 0; i < step.pages[group].size(); ++i) {
      table[i * groups + group] = entry_of(group, step.pages[group][i]);
    }
  }
}

// Lays tables one after another in host memory, which is then copied to `target` on the device.
class TableWriter {
 public:
  TableWriter(std::span<std::byte> host, uint64_t target, int64_t alignment)
      : host_(host), target_(target), alignment_(alignment) {}

  int64_t used_bytes() const { return used_bytes_; }

  // Room for `count` entries. `address` gets their place on the device.
  template <class Entry>
  std::span<Entry> append(size_t count, uint64_t& address) {
    const auto bytes = round_up<int64_t>(count * sizeof(Entry), alignment_);
    const int64_t at = std::exchange(used_bytes_, used_bytes_ + bytes);
    if (used_bytes_ > std::ssize(host_)) {
      fail("a step is larger than the limits that its executor was built for");
    }
    address = target_ + at;
    return {reinterpret_cast<Entry*>(host_.data() + at), count};
  }

  template <class Entry>
  std::span<Entry> append(size_t count, const Entry*& on_device) {
    uint64_t address = 0;
    const std::span<Entry> entries = append<Entry>(count, address);
    on_device = reinterpret_cast<const Entry*>(address);
    return entries;
  }

 private:
  std::span<std::byte> host_;
  uint64_t target_;
  int64_t alignment_, used_bytes_ = 0;
};

// The most RowPlaces that describe_moves appends.
inline int64_t most_later_places(const Limits& limits) {
  return limits.rows + int64_t{2} * kMaxGuesses * limits.sequences;
}

// Fills in `moving`, for a step with rounds, and appends the places that it points to.
// `entry_of(places)` is what the kernels know a RowPlaces by.
template <class EntryOf>
void describe_moves(TableWriter& writer, const Step& step, const KeptLayout& kept,
                    std::span<MovingRow> moving, const EntryOf& entry_of) {
  using Entry = decltype(entry_of(RowPlaces{}));
  if (step.rounds == 0) return;
  for (const StepSequence& sequence : step.sequences) {
    const int count = kept.width() > 0 ? sequence.rows + step.furthest_move(sequence) : 0;
    uint64_t address = 0;
    const std::span<Entry> places = writer.append<Entry>(count, address);
    for (int i = 0; i < count; ++i) {
      places[i] = entry_of(kept.places_of(step, sequence, sequence.position + i));
    }
    for (int i = 0; i < sequence.rows; ++i) {
      moving[sequence.first_row + i] = {count > 0 ? address + i * sizeof(Entry) : 0,
                                        sequence.unsettled > 0};
    }
  }
}

// Appends the first `width` floats of each row that has some, and calls found(row, their address).
template <class Found>
void append_spliced(TableWriter& writer, const Step& step, int width, const Found& found) {
  for (int row = 0; width > 0 && row < std::ssize(step.details); ++row) {
    const int64_t first = step.details[row].floats;
    if (first == kNoFloats) continue;
    uint64_t address = 0;
    std::copy_n(step.spliced.begin() + first, width, writer.append<float>(width, address).begin());
    found(row, address);
  }
}

}  // namespace lanner
