#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "base/error.h"
#include "program/backend.h"

// What rank 0 tells the others, and its form in bytes. All ranks run the same build.

namespace lanner {

// An order is one of these, and then a CompileOrder and the pages, or a step, or nothing.
enum class Order : uint8_t { Compile, Run, Stop };

struct CompileOrder {
  uint64_t fingerprint;  // of the model, which must be the same on every rank
  Limits limits;
};

class OrderWriter {
 public:
  explicit OrderWriter(std::vector<std::byte>& bytes) : bytes_(bytes) { bytes_.clear(); }

  template <class Plain>
  void field(const Plain& value) {
    append(std::as_bytes(std::span(&value, 1)));
  }
  template <class Item>
  void size(const std::vector<Item>& items) {
    field(items.size());
  }
  template <class Plain>
  void list(const std::vector<Plain>& items) {
    size(items);
    append(std::as_bytes(std::span(items)));
  }

 private:
  void append(std::span<const std::byte> more) {
    bytes_.insert(bytes_.end(), more.begin(), more.end());
  }

  std::vector<std::byte>& bytes_;
};

class OrderReader {
 public:
  explicit OrderReader(std::span<const std::byte> bytes) : bytes_(bytes) {}

  template <class Plain>
  void field(Plain& value) {
    take(std::as_writable_bytes(std::span(&value, 1)));
  }
  template <class Item>
  void size(std::vector<Item>& items) {
    size_t count = 0;
    field(count);
    items.resize(count);
  }
  template <class Plain>
  void list(std::vector<Plain>& items) {
    size(items);
    take(std::as_writable_bytes(std::span(items)));
  }

 private:
  void take(std::span<std::byte> out) {
    if (out.size() > bytes_.size()) fail("rank 0 runs another version of lanner");
    if (!out.empty()) std::memcpy(out.data(), bytes_.data(), out.size());
    bytes_ = bytes_.subspan(out.size());
  }

  std::span<const std::byte> bytes_;
};

// For both the writer and the reader. The step that is read has tokens of 0, and outputs that only
// name the picked rows.
template <class Archive, class StepType>
void transfer_step(Archive& archive, StepType& step) {
  archive.size(step.tokens);
  archive.list(step.sequences);
  archive.size(step.pages);
  for (auto& table : step.pages) archive.list(table);
  archive.size(step.outputs);
  for (auto& output : step.outputs) {
    archive.field(output.row);
    archive.field(output.sequence);
  }
  archive.list(step.types);
  archive.list(step.saves);
  archive.list(step.details);
  archive.list(step.spliced);
}

}  // namespace lanner
