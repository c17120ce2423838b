#pragma once

#include <cstddef>
#include <cstdint>

namespace lanner::cpu {

// Zeroed memory that is committed as it is first touched, in huge pages where the system has them.
class Memory {
 public:
  explicit Memory(int64_t bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::byte* data() const { return data_; }

 private:
  size_t mapped_bytes_;
  void* mapping_;
  std::byte* data_;
};

}  // namespace lanner::cpu
