#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace lanner {

inline constexpr int kMaxConfigSize = 1 << 24;  // of a width, a count or a vocabulary
inline constexpr int kMaxLayers = 1024;

// Typed access to a JSON object. A null counts as absent. An absent key with no fallback, or a
// value of the wrong type, throws an Error that names the file and the key.
class Config {
 public:
  Config(Json object, std::string source);

  const std::string& source() const { return source_; }
  const Json& json() const { return *object_; }
  bool has(std::string_view key) const;

  int size(std::string_view key) const;                // 1 to kMaxConfigSize
  int size(std::string_view key, int fallback) const;  // 0 to kMaxConfigSize
  int64_t integer(std::string_view key) const;
  int64_t integer(std::string_view key, int64_t fallback) const;
  double number(std::string_view key) const;
  double number(std::string_view key, double fallback) const;
  bool flag(std::string_view key, bool fallback = false) const;
  std::string string(std::string_view key) const;
  std::string string(std::string_view key, std::string_view fallback) const;

  // Empty if absent; a scalar is a list of one.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  std::vector<std::string> strings(std::string_view key) const;

  // A nested object; an empty one if absent.
  Config section(std::string_view key) const;

  // Throws "SOURCE: KEY PROBLEM", as in reject("head_dim", "must be even").
  [[noreturn]] void reject(std::string_view key, std::string_view problem) const;

 private:
  const Json* find(std::string_view key) const;
  const Json& require(std::string_view key) const;

  std::shared_ptr<const Json> object_;
  std::string source_, key_prefix_;
};

}  // namespace lanner
