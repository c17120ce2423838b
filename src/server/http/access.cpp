#include "server/http/access.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/option_name.h"
#include "base/os/input_file.h"
#include "server/api_error.h"

namespace lanner {
namespace {

struct Authority {
  std::string name, port;  // the port may be empty
};

// Of "name", "name:port" or "[::1]:port", with or without a "scheme://" before it.
Authority authority_of(std::string text) {
  if (const size_t scheme = text.find("://"); scheme != text.npos) text.erase(0, scheme + 3);
  const size_t colon = text.find(':', text.starts_with('[') ? text.find(']') : 0);
  return {lower_case(text.substr(0, colon)), colon == text.npos ? "" : text.substr(colon + 1)};
}

std::string host_name(std::string text) { return authority_of(std::move(text)).name; }

std::string origin_name(std::string text) {
  if (text.ends_with('/')) text.pop_back();
  return lower_case(text);
}

bool is_ipv4(const std::string& name) { return name.find_first_not_of("0123456789.") == name.npos; }

bool is_loopback(const std::string& name) {
  return name == "localhost" || name.ends_with(".localhost") || name == "[::1]" ||
         (is_ipv4(name) && name.starts_with("127."));
}

// An address, or a name that is not in the public DNS, where anyone can point a name anywhere.
bool is_beyond_rebinding(const std::string& name) {
  constexpr const char* kPrivateDomains[] = {".localhost", ".local",     ".localdomain",
                                             ".lan",       ".home.arpa", ".internal"};
  return is_ipv4(name) || name.starts_with('[') || name.find('.') == name.npos ||
         std::ranges::any_of(kPrivateDomains, [&](const char* end) { return name.ends_with(end); });
}

bool is_listed(const std::vector<std::string>& list, const std::string& value,
               std::string (*normalize)(std::string)) {
  return std::ranges::any_of(list, [&, wanted = normalize(value)](const std::string& entry) {
    return entry == "*" || normalize(entry) == wanted;
  });
}

// Takes a time that depends on the length of the guess alone.
bool is_key(const std::string& guess, const std::string& key) {
  volatile size_t difference = guess.size() ^ key.size();
  for (size_t i = 0; i < guess.size(); ++i) {
    difference = difference | static_cast<unsigned char>(guess[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

std::string bearer_token(const std::string& authorization) {
  const size_t token = authorization.find_first_not_of(' ', 7);
  if (lower_case(authorization.substr(0, 7)) != "bearer " || token == std::string::npos) return "";
  return authorization.substr(token);
}

}  // namespace

void Access::read_key_file(const std::string& path) {
  constexpr int64_t kMaxKeyFileBytes = 1 << 20;
  const std::string text = read_file(path, kMaxKeyFileBytes);
  std::string_view rest = text;
  if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);  // a byte-order mark
  const size_t before = api_keys.size();
  while (!rest.empty()) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    const std::string_view key = without_outer_spaces(line);
    if (!key.empty() && !key.starts_with('#')) api_keys.emplace_back(key);
  }
  if (api_keys.size() == before) fail("{} has no key", option_setting("api_key_file", path));
}

void Access::settle_keys() {
  const std::string source =
      str("a key of {}, {} or LANNER_API_KEY", option_name("api_key"), option_name("api_key_file"));
  for (std::string& key : api_keys) {
    key = std::string(without_outer_spaces(key));
    if (key.empty()) fail("{} is empty; give a key, or leave it unset to require none", source);
    if (std::ranges::any_of(key, [](unsigned char c) { return c < 0x20 || c == 0x7f; })) {
      fail("{} has a line break or another control character, which no header can carry", source);
    }
  }
}

void Access::check_browser(const ServerRequest& request) const {
  const std::string host = request.header("Host"), origin = request.header("Origin");
  if ((bound_to_loopback || !hosts.empty()) && !host.empty() && !is_loopback(host_name(host)) &&
      !is_listed(hosts, host, host_name)) {
    throw ApiError(403,
                   str("the host {:.100} is not allowed; see {}", host, option_name("allow_host")));
  }
  if (!origin.empty() && !is_listed(origins, origin, origin_name) && !is_own_page(origin, host)) {
    throw ApiError(403, str("the origin {:.100} is not allowed; see {} if it is this server's own "
                            "name, and else {}",
                            origin, option_name("allow_host"), option_name("allow_origin")));
  }
}

bool Access::is_own_page(const std::string& origin, const std::string& host) const {
  if (origin.find("://") == origin.npos) return false;  // "null", from a file or a sandbox
  const Authority page = authority_of(origin), server = authority_of(host);
  if (bound_to_loopback && is_loopback(page.name)) return true;
  // A proxy may have put anything in Host.
  const auto is_page = [&](const std::string& entry) { return host_name(entry) == page.name; };
  if (std::ranges::any_of(hosts, is_page)) return true;

  const std::string default_port = origin.starts_with("https:") ? "443" : "80";
  // nginx's $host has no port.
  const bool same_port =
      server.port.empty() || server.port == (page.port.empty() ? default_port : page.port);
  const bool same_name =
      page.name == server.name || (is_loopback(page.name) && is_loopback(server.name));
  if (!same_name || !same_port) return false;
  // A page that has rebound its name looks just the same, but it does not know the key.
  return is_beyond_rebinding(page.name) || !api_keys.empty() || is_listed(hosts, host, host_name);
}

std::string Access::check_key(const ServerRequest& request) const {
  if (api_keys.empty()) return "";
  for (const std::string& guess :
       {bearer_token(request.header("Authorization")), request.header("x-api-key")}) {
    const auto matches = [&](const std::string& key) { return is_key(guess, key); };
    if (std::ranges::count_if(api_keys, matches) > 0) return guess;
  }
  throw ApiError(401, "give the API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                 "invalid_api_key");
}

void Access::add_cors_headers(const ServerRequest& request, ServerResponse& response) const {
  const std::string origin = request.header("Origin");
  if (origin.empty() || !is_listed(origins, origin, origin_name)) return;
  response.headers.emplace_back("Access-Control-Allow-Origin", origin);
  response.headers.emplace_back("Vary", "Origin");
  response.headers.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Retry-After");
  if (request.method != "OPTIONS") return;
  response.headers.emplace_back("Access-Control-Allow-Methods", "GET, POST, DELETE");
  response.headers.emplace_back("Access-Control-Allow-Headers",
                                request.header("Access-Control-Request-Headers"));
  response.headers.emplace_back("Access-Control-Max-Age", "600");
}

}  // namespace lanner
