#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "quant/encoding.h"

// How the CPU holds a matrix, which a GPU has to know to read the same copy.
//
// A strip is as many rows as a vector has lanes. Each block is cut into fields, which are its 16-
// or 8-bit scales and otherwise four bytes each. A strip holds each field of all its rows side by
// side, and after them likewise any scales and zeros.

namespace lanner {

// Zeros pad a row to a multiple of so many columns, and an expert to a divisor of so many rows.
inline constexpr int kStripColumns = 32, kMostPaddedRows = 64;

// Bytes [narrow_begin, narrow_end) of a block are fields of `narrow_bytes`, and the rest of four.
struct BlockFields {
  int block_bytes;
  int narrow_begin = 0, narrow_end = 0, narrow_bytes = 2;
};

// Bytes that stay together.
struct StripField {
  int first, bytes;
};

struct StripLayout {
  StripLayout(const Encoding& encoding, int64_t columns);

  // The field that has byte `at` of a row.
  LANNER_PORTABLE StripField field_at(int at) const {
    if (at >= planes.zeros_at) return {at, 1};
    if (at >= planes.scales_at) {
      const int bytes = planes.scaling.type == Format::F32 ? 4 : 2;
      return {at & -bytes, bytes};
    }
    const int within = at % fields.block_bytes;
    if (within < fields.narrow_begin) return {at - (within & 3), 4};
    if (within >= fields.narrow_end) return {at - ((within - fields.narrow_end) & 3), 4};
    return {at - (within & (fields.narrow_bytes - 1)), fields.narrow_bytes};
  }

  Planes planes;       // of a padded row
  BlockFields fields;  // floats count as blocks of kStripColumns
};

// In these formats each word of codes is also rearranged, so that any four neighbouring codes have
// a byte each.
constexpr bool spreads_codes(Format format) {
  return format == Format::INT4 || format == Format::Q2_0 || format == Format::Q1_0;
}

// Which of a block's codes of `bits` then lies where code i did.
LANNER_PORTABLE int spread_index(int bits, int i) {
  const int in_word = 32 / bits;
  return i / in_word * in_word + i % 4 * (in_word / 4) + i % in_word / 4;
}

// Changes a row's blocks in place, to the form that a strip has them in or back.
void rearrange_for_strips(Format format, std::span<std::byte> blocks);
void rearrange_from_strips(Format format, std::span<std::byte> blocks);

// A stack of experts in strips. The byte at `at` in `field` of row r of a strip is at
// field.first * lanes + r * field.bytes + (at - field.first).
struct HostMatrix {
  std::span<const std::byte> allocation;  // whole pages, which may hold other weights too
  const std::byte* data;
  int lanes;
  int padded_rows;  // of each expert, in whole strips
};

}  // namespace lanner
