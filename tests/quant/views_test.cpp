#include "quant/views.h"

#include <gtest/gtest.h>

#include <array>

#include <numeric>

#include "base/error.h"

namespace lanner {
namespace {

using Floats = std::vector<float>;

Weight counting(int rows, int cols, float first = 0) {
  Floats values(static_cast<size_t>(rows) * cols);
  std::iota(values.begin(), values.end(), first);
  return owned_weight("w", cols, values);
}

// However its rows are asked for.
void expect_values(const Weight& view, int cols, const Floats& expected) {
  ASSERT_EQ(view.cols, cols);
  ASSERT_EQ(view.rows * cols, std::ssize(expected));
  for (int64_t first = 0; first < view.rows; ++first) {
    for (int64_t end = first + 1; end <= view.rows; ++end) {
      Floats got((end - first) * cols);
      view.decode_rows(first, got);
      EXPECT_EQ(got, Floats(expected.begin() + first * cols, expected.begin() + end * cols));
    }
  }
}

TEST(Views, GiveTheRightValuesFromAnyRow) {
  const Weight w = counting(4, 3);
  expect_values(slice_rows(w, 1, 2), 3, {3, 4, 5, 6, 7, 8});
  expect_values(slice_cols(w, 1, 2), 2, {1, 2, 4, 5, 7, 8, 10, 11});
  expect_values(gather_rows(w, 3, [](int64_t r) { return (r + 2) % 4; }), 3,
                {6, 7, 8, 9, 10, 11, 0, 1, 2});
  expect_values(concat_rows("c", {counting(2, 1), counting(1, 1, 7), counting(2, 1, 4)}), 1,
                {0, 1, 7, 4, 5});
  expect_values(reshape(w, 2), 2, w.floats());
  expect_values(transpose(w), 4, {0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11});
  expect_values(transpose(w, 2), 2, {0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11});
  expect_values(map_values(counting(2, 1), [](float x) { return x + 1; }), 1, {1, 2});
}

TEST(Views, JoinUnlikeFormatsAsFloats) {
  const Weight two = owned_weight("h", Format::F16, 1, {std::byte{0}, std::byte{0x40}});
  expect_values(concat_rows("c", {two, counting(1, 1, 5)}), 1, {2, 5});
}

// Two rows of 320, in groups of 128, with every byte different from its neighbours.
Weight scaled_integers(Format format) {
  const Encoding encoding{format, {128, Format::BF16, true}};
  std::vector<std::byte> bytes(2 * encoding.row_bytes(320));
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i * 37 % 113);
  return owned_weight("q", encoding, 320, std::move(bytes));
}

TEST(Views, ColumnsTakeTheirScalesWithThem) {
  const Weight whole = scaled_integers(Format::INT4), plain = map_values(whole, std::identity{});
  for (const auto [first, cols, group] :
       {std::array{128, 192, 128}, {64, 128, 64}, {96, 224, 32}}) {
    const Weight cut = slice_cols(whole, first, cols);
    EXPECT_EQ(cut.scaling.group, group);
    expect_values(cut, cols, slice_cols(plain, first, cols).floats());
  }
  for (const auto [a, inner] : {std::pair{2, 32}, {4, 16}}) {
    const Weight swapped = swap_input_axes(whole, a, 5, inner);
    EXPECT_EQ(swapped.format, inner == 32 ? Format::INT4 : Format::F32);
    expect_values(swapped, 320, swap_input_axes(plain, a, 5, inner).floats());
  }
}

TEST(Views, SortedColumnsKeepTheirInputs) {
  std::vector<int32_t> order(320);
  for (int c = 0; c < 320; ++c) order[c] = c * 7 % 320;
  const Weight sorted = sort_cols(scaled_integers(Format::INT8), order);
  const Weight plain = map_values(sorted, std::identity{});
  expect_values(swap_input_axes(sorted, 2, 5, 32), 320, swap_input_axes(plain, 2, 5, 32).floats());
  expect_values(slice_cols(sorted, 32, 64), 64, slice_cols(plain, 32, 64).floats());
  EXPECT_EQ(concat_rows("c", {sorted, sorted}).format, Format::INT8);
  EXPECT_EQ(concat_rows("c", {sorted, scaled_integers(Format::INT8)}).format, Format::F32);
}

TEST(Views, TransposeReadsItsSourceOnce) {
  Weight source = counting(130, 37);
  int64_t bytes_read = 0;
  source.read = [&, read = source.read](int64_t first, std::span<std::byte> out) {
    bytes_read += std::ssize(out);
    read(first, out);
  };
  const Weight view = transpose(source);
  Floats row(130);
  for (int r = 0; r < 37; ++r) {
    view.decode_rows(r, row);
    for (int c = 0; c < 130; ++c) ASSERT_EQ(row[c], c * 37 + r);
  }
  EXPECT_EQ(bytes_read, source.bytes());
}

TEST(Views, RefuseShapesThatDoNotFit) {
  const Weight w = counting(4, 3);
  const Weight blocks = owned_weight("q", Format::Q8_0, 32, std::vector<std::byte>(68));
  EXPECT_THROW(slice_rows(w, 3, 2), Error);
  EXPECT_THROW(slice_cols(blocks, 0, 16), Error);
  EXPECT_THROW(concat_rows("c", {w, counting(1, 2)}), Error);
  EXPECT_THROW(reshape(w, 5), Error);
  EXPECT_THROW(transpose(w, 3), Error);
  EXPECT_THROW(transpose(blocks), Error);
}

}  // namespace
}  // namespace lanner
