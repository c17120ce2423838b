#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>

namespace lanner {

struct FetchLimits {
  std::span<const std::string> hosts;  // each NAME, on any port, or NAME:PORT
  int64_t bytes = 0;
  std::chrono::steady_clock::time_point deadline;
};

// Whether it is a NAME or NAME:PORT.
bool is_host(const std::string& host);

// The body at an http or https URL that a client chose. Only the allowed hosts are contacted, also
// through redirects, and the hub's token is never sent. Throws an Error that says why not.
std::string fetch_from_allowed_host(const std::string& url, const FetchLimits& limits);

}  // namespace lanner
