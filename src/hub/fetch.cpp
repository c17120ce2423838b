#include "hub/fetch.h"

#include <curl/curl.h>

#include <algorithm>
#include <memory>
#include <new>

#include "base/ascii.h"
#include "base/option_name.h"
#include "base/progress.h"
#include "hub/http.h"

namespace lanner {
namespace {

constexpr int kMaxFetchRedirects = 5;

// Parsed by libcurl, so that the host that is checked is the one that it connects to.
class WebAddress {
 public:
  // A relative address is resolved against the present one.
  bool go_to(const std::string& address) {
    if (!url_) throw std::bad_alloc();
    return address.find('\0') == address.npos &&
           curl_url_set(url_.get(), CURLUPART_URL, address.c_str(), CURLU_DISALLOW_USER) ==
               CURLUE_OK &&
           (part(CURLUPART_SCHEME) == "http" || part(CURLUPART_SCHEME) == "https");
  }

  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* text = nullptr;
    curl_url_get(url_.get(), which, &text, flags);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return text ? text : "";
  }

  std::string host() const { return lower_case(part(CURLUPART_HOST)); }
  std::string host_and_port() const {
    return str("{}:{}", host(), part(CURLUPART_PORT, CURLU_DEFAULT_PORT));
  }

  bool is_on(const std::string& allowed) const {
    return lower_case(allowed) == host() || lower_case(allowed) == host_and_port();
  }

 private:
  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
};

}  // namespace

bool is_host(const std::string& host) {
  WebAddress address;
  return host.find('*') == host.npos && address.go_to("http://" + host) && address.is_on(host);
}

std::string fetch_from_allowed_host(const std::string& url, const FetchLimits& limits) {
  WebAddress address;
  if (!address.go_to(url)) fail("it is not an http or https URL without a login");
  const HubSettings hub = HubSettings::from_environment();
  const HubSettings anonymous{
      .retry_seconds = 0, .ca_file = hub.ca_file, .ca_folder = hub.ca_folder};
  HttpClient client(anonymous);
  for (int redirects = 0; redirects <= kMaxFetchRedirects; ++redirects) {
    if (std::ranges::none_of(limits.hosts, [&](const auto& host) { return address.is_on(host); })) {
      fail("{} {:.100}, which {} does not name", redirects > 0 ? "it redirects to" : "it is on",
           address.host_and_port(), option_name("allow_image_host"));
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(
        limits.deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0) fail("the time for the request's downloads has run out");
    std::string body;
    const auto receive = [&](const HttpResponse&, std::string_view piece) {
      if (std::ssize(body.append(piece)) <= limits.bytes) return true;
      fail("it is larger than the {} that the request may still download",
           format_bytes(limits.bytes));
    };
    const HttpResponse response = client.send({.url = address.part(CURLUPART_URL),
                                               .follow_redirects = false,
                                               .limit_ms = left.count(),
                                               .receive = receive});
    if (response.ok()) return body;
    const std::string next = response.header("location");
    if (response.status / 100 != 3 || next.empty()) {
      fail("the server answered with HTTP status {}", response.status);
    }
    if (!address.go_to(next)) fail("it redirects to what is not an http or https URL");
  }
  fail("it redirects more than {} times", kMaxFetchRedirects);
}

}  // namespace lanner
