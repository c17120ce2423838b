#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <exception>
#include <thread>

#include "base/ascii.h"
#include "base/log.h"

namespace lanner {
namespace {

constexpr long kMaxRedirects = 10;
constexpr long kMaxConnectSeconds = 15;
constexpr long kBufferBytes = 512 << 10;
constexpr int kMaxRetriesOfFaults = 2, kMaxRetriesOfRateLimits = 5;

struct Transfer {
  const HttpRequest& request;
  HttpResponse response;
  bool stopped = false;
  std::exception_ptr error;  // cannot be thrown through libcurl
};

size_t on_header(char* data, size_t, size_t size, void* context) {
  HttpResponse& response = static_cast<Transfer*>(context)->response;
  std::string line(data, size);
  line.erase(line.find_last_not_of(" \t\r\n") + 1);
  if (line.starts_with("HTTP/")) {
    response.status = std::atoi(line.c_str() + std::min(line.find(' '), line.size()));
    std::erase_if(response.headers,
                  [](const auto& entry) { return !entry.first.starts_with("x-"); });
  } else if (const size_t colon = line.find(':'); colon != line.npos) {
    response.headers[lower_case(line.substr(0, colon))] =
        without_outer_spaces(line.substr(colon + 1));
  }
  return size;
}

size_t on_body(char* data, size_t, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  try {
    transfer.stopped = !transfer.response.ok() || !transfer.request.receive ||
                       !transfer.request.receive(transfer.response, {data, size});
  } catch (...) {
    transfer.error = std::current_exception();
    transfer.stopped = true;
  }
  return transfer.stopped ? CURL_WRITEFUNC_ERROR : size;
}

std::string percent_decoded(std::string_view text) {
  if (text.empty()) return "";
  const std::unique_ptr<char, void (*)(void*)> decoded(
      curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), nullptr), curl_free);
  return decoded ? decoded.get() : "";
}

// libcurl quotes the address of a proxy that it cannot use, with any password in it.
std::string without_login(std::string message) {
  const size_t at = message.rfind('@');
  if (at == message.npos) return message;
  const size_t quote = message.find('\'');
  const size_t first = quote < at ? quote + 1 : 0;
  return message.erase(first, at + 1 - first);
}

// The hub's own way to say it is `RateLimit: "api";r=0;t=55`.
int64_t seconds_until_rate_limit_ends(const HttpResponse& response) {
  const std::string limit = response.header("ratelimit");
  const size_t field = limit.find("t=", limit.find(';'));
  if (response.status != 429 || field == limit.npos) return 0;
  return std::strtoll(limit.c_str() + field + 2, nullptr, 10);
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(const HubSettings& settings)
    : settings_(settings), curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) fail("libcurl could not start");
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  int64_t seconds_left = settings_.retry_seconds;
  for (int retries = 0;; ++retries) {
    HttpResponse response = send_once(request);
    if (response.status != 429 && response.status < 500) return response;
    const int64_t asked = response.retry_after_seconds;
    const int64_t pause = asked > 0 ? asked : 1 << retries;
    const int most_retries = response.status == 429 ? kMaxRetriesOfRateLimits : kMaxRetriesOfFaults;
    const std::string answer = str("the server answered with HTTP status {}", response.status);
    if (retries >= most_retries || pause > seconds_left) {
      fail<ServerBusy>("{}{}", answer,
                       asked > 0 ? str(", and asks for a wait of {} s", asked) : "");
    }
    log_warning(str("{}; trying again in {} s", answer, pause));
    std::this_thread::sleep_for(std::chrono::seconds(pause));
    seconds_left -= pause;
  }
}

HttpResponse HttpClient::send_once(const HttpRequest& request) {
  Transfer transfer{request};
  char detail[CURL_ERROR_SIZE] = "";
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl_.get(), option, value);
  };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_NOBODY, long{request.head});
  set(CURLOPT_USERAGENT, "lanner");
  set(CURLOPT_PROTOCOLS_STR, request.url.starts_with("https:") ? "https" : "http,https");
  set(CURLOPT_FOLLOWLOCATION, long{request.follow_redirects});
  set(CURLOPT_MAXREDIRS, kMaxRedirects);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_CONNECTTIMEOUT, std::min<long>(request.patience_seconds, kMaxConnectSeconds));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, long{request.patience_seconds});
  set(CURLOPT_TIMEOUT_MS, static_cast<long>(request.limit_ms));
  set(CURLOPT_ERRORBUFFER, detail);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, on_body);
  set(CURLOPT_WRITEDATA, &transfer);
  if (request.first_byte > 0 || request.last_byte) {
    const std::string last = request.last_byte ? std::to_string(*request.last_byte) : "";
    set(CURLOPT_RANGE, str("{}-{}", request.first_byte, last).c_str());
  }
  if (!settings_.ca_file.empty()) set(CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_folder.empty()) set(CURLOPT_CAPATH, settings_.ca_folder.c_str());
  // libcurl withholds these after a redirect to another host, port or scheme.
  if (!settings_.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  } else if (const std::string& login = settings_.login; !login.empty()) {
    const size_t colon = login.find(':');
    set(CURLOPT_USERNAME, percent_decoded(login.substr(0, colon)).c_str());
    set(CURLOPT_PASSWORD,
        colon == login.npos ? "" : percent_decoded(login.substr(colon + 1)).c_str());
  }

  const CURLcode result = curl_easy_perform(curl_.get());
  curl_off_t retry_after = 0;
  curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &retry_after);
  curl_easy_reset(curl_.get());
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (result != CURLE_OK && !transfer.stopped) {
    fail<NetworkError>("{}", *detail ? without_login(detail) : curl_easy_strerror(result));
  }
  transfer.response.retry_after_seconds =
      std::max<int64_t>(retry_after, seconds_until_rate_limit_ends(transfer.response));
  return std::move(transfer.response);
}

std::string escape_url_path(std::string_view path) {
  std::string escaped;
  for (const unsigned char c : path) {
    const bool plain =
        (c < 0x80 && std::isalnum(c)) || std::string_view("/-._~").find(c) != path.npos;
    escaped += plain ? std::string(1, static_cast<char>(c)) : str("%{:02X}", c);
  }
  return escaped;
}

}  // namespace lanner
