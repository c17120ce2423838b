#include "backends/vulkan/offload/repacking.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/packing.h"
#include "quant/strips.h"

namespace lanner::vulkan {
namespace {

// Bits are flipped in a row of these bytes. Zeros would not do, since packing turns FP4's -0 into
// 0.
constexpr std::byte kProbeByte{0x11};

// Finds the moves for a band of one block, with its bytes named as they are in a whole row.
class BlockProbe {
 public:
  BlockProbe(const Encoding& encoding, int columns)
      : encoding_(encoding),
        columns_(std::max(info(encoding.format).block_weights, kStripColumns)),
        block_(encoding, columns_),
        row_(encoding, columns),
        words_(band_bytes(encoding, columns_) / 4) {
    for (int row = 0; row < static_cast<int>(kBandRows); ++row) probe(row);
  }

  int columns() const { return columns_; }

  // Of words [first, end): each one's heading, then each one's first move, and so on.
  std::vector<BitMove> table(uint32_t first, uint32_t end, bool has_fp4) const {
    const uint32_t count = end - first;
    const auto chunk_words = static_cast<uint32_t>(count * kChunkColumns / columns_);
    std::vector<BitMove> table(count);
    for (uint32_t i = 0; i < count; ++i) {
      const auto& [constant, moves] = words_[first + i];
      const bool is_fp4 = has_fp4 && i % chunk_words < 4 * kBandRows;
      table[i] = {static_cast<uint>(moves.size()), is_fp4, 0, constant};
      table.resize(std::max(table.size(), (moves.size() + 1) * count));
      for (size_t m = 0; m < moves.size(); ++m) table[(m + 1) * count + i] = moves[m];
    }
    return table;
  }

 private:
  struct Word {
    uint32_t constant = 0;
    std::vector<BitMove> moves;
  };

  std::vector<uint32_t> pack(std::vector<std::byte> bytes, int row) const {
    rearrange_from_strips(encoding_.format, std::span(bytes).first(block_.planes.scales_at));
    std::vector<uint32_t> band(words_.size());
    pack_row(encoding_, columns_, bytes, row, std::as_writable_bytes(std::span(band)));
    return band;
  }

  void probe(int row) {
    std::vector<std::byte> bytes(block_.planes.row_bytes, kProbeByte);
    const std::vector<uint32_t> usual = pack(bytes, row);
    for (size_t w = 0; w < usual.size(); ++w) words_[w].constant ^= usual[w];
    for (int bit = 0; bit < 8 * std::ssize(bytes); ++bit) {
      const std::byte flip = std::byte{1} << bit % 8;
      bytes[bit / 8] ^= flip;
      const std::vector<uint32_t> band = pack(bytes, row);
      bytes[bit / 8] = kProbeByte;
      for (auto [at, other] = std::ranges::mismatch(band, usual); at != band.end();) {
        Word& word = words_[at - band.begin()];
        if ((kProbeByte & flip) == flip) word.constant ^= *at ^ *other;
        add_moves(word, row, bit, *at ^ *other);
        std::tie(at, other) = std::mismatch(at + 1, band.end(), other + 1);
      }
    }
  }

  void add_moves(Word& word, uint32_t row, int bit, uint32_t targets) const {
    const StripField field = block_.field_at(bit / 8);
    const auto size = static_cast<uint32_t>(field.bytes);
    const Planes &own = block_.planes, &whole = row_.planes;
    const bool in_block = field.first < own.scales_at;
    const int64_t first = in_block                     ? field.first
                          : field.first < own.zeros_at ? whole.scales_at
                                                       : whole.zeros_at;
    for (; targets != 0; targets &= targets - 1) {
      const int target = std::countr_zero(targets);
      const uint32_t turn = (target - (bit - 8 * field.first)) & 31;
      const BitMove move{static_cast<uint>(first), in_block ? block_.fields.block_bytes : size,
                         row | size << 8 | turn << 16, 0};
      auto found = std::ranges::find_if(word.moves, [&](const BitMove& other) {
        return other.first == move.first && other.shape == move.shape;
      });
      if (found == word.moves.end()) found = word.moves.insert(found, move);
      found->mask |= 1U << target;
    }
  }

  Encoding encoding_;
  int columns_;
  StripLayout block_, row_;
  std::vector<Word> words_;
};

}  // namespace

std::array<BandRegion, 2> band_regions(const Encoding& encoding, int columns) {
  const BlockProbe probe(encoding, columns);
  const auto words = [](int64_t bytes) { return static_cast<uint32_t>(bytes / 4); };
  const uint32_t header = words(header_bytes(encoding, columns));
  const uint32_t chunks = words(band_bytes(encoding, columns)) - header;
  const uint32_t own_header = words(header_bytes(encoding, probe.columns()));
  const uint32_t own_end = words(band_bytes(encoding, probe.columns()));
  const bool has_fp4 = encoding.format == Format::MXFP4 || encoding.format == Format::NVFP4;
  return {{{0, own_header, header / std::max(own_header, 1U), probe.table(0, own_header, false)},
           {header, own_end - own_header, chunks / (own_end - own_header),
            probe.table(own_header, own_end, has_fp4)}}};
}

}  // namespace lanner::vulkan
