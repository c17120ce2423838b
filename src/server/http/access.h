#pragma once

#include <string>
#include <vector>

#include "server/http/http.h"

namespace lanner {

// Who may use the server.
struct Access {
  std::vector<std::string> api_keys;  // none lets anyone in
  std::vector<std::string> hosts;     // names besides the loopback ones, or "*"
  std::vector<std::string> origins;   // pages that may call from elsewhere, or "*"
  bool public_metrics = false;        // /metrics needs no key
  bool bound_to_loopback = true;

  // Adds a key for each line of the file, but for blank ones and those that start with #.
  void read_key_file(const std::string& path);
  // Trims each key: a secret from a file often ends in a newline. Throws for one that is empty, or
  // that no client could send.
  void settle_keys();

  // Any web page can make a browser call a port that the browser can reach, directly or by pointing
  // the page's own name there (DNS rebinding). The Origin and Host headers give it away. Throws a
  // 403.
  void check_browser(const ServerRequest& request) const;
  // Returns the key that the request has, or "" if the server needs none. Throws a 401.
  std::string check_key(const ServerRequest& request) const;
  void add_cors_headers(const ServerRequest& request, ServerResponse& response) const;

 private:
  bool is_own_page(const std::string& origin, const std::string& host) const;
};

}  // namespace lanner
