#include "hub/settings.h"

#include <algorithm>
#include <cstdlib>

#include "base/ascii.h"
#include "base/error.h"
#include "base/os/input_file.h"
#include "base/os/machine.h"
#include "base/os/process.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

// The first of `names` that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    if (std::string value = environment_variable(name); !value.empty()) return value;
  }
  return fallback;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = variable(names, fallback.string());
  return path.starts_with("~/") ? home_folder() / path.substr(2) : fs::path(path);
}

bool flag_variable(std::initializer_list<const char*> names) {
  const std::string value = lower_case(variable(names));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

int seconds_variable(const char* name, int fallback) {
  const double seconds = std::atof(variable({name}).c_str());
  return seconds >= 1 ? static_cast<int>(std::min(seconds, 600.0)) : fallback;
}

std::string token_of(const fs::path& home) {
  if (flag_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path saved = path_variable({"HF_TOKEN_PATH"}, home / "token");
  if (token.empty() && can_read(saved)) token = read_file(saved, 1 << 16);
  // It goes into a header, where a line break would start another.
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

// Removes "user:password@" from the address, and returns it without the @.
std::string take_login(std::string& address) {
  const size_t at = address.rfind('@');
  if (at == address.npos) return "";
  const size_t scheme_end = address.find("://");
  const size_t first = scheme_end < at ? scheme_end + 3 : 0;
  std::string login = address.substr(first, at - first);
  if (login.find('/') != login.npos) {  // so there is no telling which part is the host
    fail("HF_ENDPOINT has a / before an @; write %2F in a password, and %40 in a path");
  }
  address.erase(first, login.size() + 1);
  return login;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path caches = path_variable({"XDG_CACHE_HOME"}, "~/.cache");
  const fs::path home = path_variable({"HF_HOME"}, caches / "huggingface");
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const std::string login = take_login(endpoint);
  return {
      .endpoint = endpoint,
      .login = login,
      .token = token_of(home),
      .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .offline = flag_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .answer_seconds = seconds_variable("HF_HUB_ETAG_TIMEOUT", 10),
      .stall_seconds = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", 30),
      .ca_file = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"},
                          certificate_authorities_file()),
      .ca_folder = variable({"SSL_CERT_DIR"}),
  };
}

}  // namespace lanner
