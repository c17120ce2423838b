#include "base/ascii.h"
#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/options.h"
#include "cli/output.h"
#include "cli/settings.h"
#include "hub/http.h"

namespace lanner {
namespace {

constexpr int kServerPatienceSeconds = 10;
constexpr size_t kMaxProcessListBytes = 16 << 20;

class Ps final : public Command {
 public:
  Ps()
      : Command("ps", "Show the models that a running server has loaded",
                {"lanner ps", "lanner ps --url https://models.example --api-key \"$KEY\""}) {
    add({{"--host", "ADDRESS", "Where the server listens", text(host_)},
         {"--port", "N", "Its port", integer(port_, 1, 65535)},
         {"--url", "URL", "In place of those two, as for a server with TLS", text(url_)},
         {"--api-key", "KEY", "The server's key, if it needs one", text(key_)},
         json_flag(json_)});
  }

  void run() override {
    read_environment(*this);
    const Json answer = ask();
    Json models = Json::array();
    std::vector<TableRow> rows = {{"model", "device", "memory", "context", "requests", "idle"}};
    for (const Json& model : answer.at("models")) {
      const auto number = [&](const char* key) { return model.value(key, int64_t{0}); };
      models.push_back({{"model", model.value("model", "")},
                        {"device", model.value("device", "")},
                        {"bytes", number("size")},
                        {"context", number("context_length")},
                        {"requests", number("requests")},
                        {"idle_seconds", number("idle_seconds")}});
      rows.push_back({printable(model.value("model", "")), printable(model.value("device", "")),
                      format_bytes(number("size")), str("{}", number("context_length")),
                      str("{}", number("requests")), str("{} s", number("idle_seconds"))});
    }
    if (json_) return print_json({{"models", models}});
    models.empty() ? log_info("no model is loaded") : print(format_table(rows, 2));
  }

 private:
  std::string server_url() const {
    if (!url_.empty()) return url_.substr(0, url_.find_last_not_of('/') + 1);
    // The server's own setting may stand for every address.
    const std::string host = host_ == "0.0.0.0" ? "127.0.0.1" : host_ == "::" ? "::1" : host_;
    return str("http://{}:{}", host.find(':') == host.npos ? host : '[' + host + ']', port_);
  }

  Json ask() const {
    const HubSettings hub = HubSettings::from_environment();
    // Hugging Face's token must not go to this server.
    const HubSettings settings{.token = std::string(without_outer_spaces(key_)),
                               .retry_seconds = 0,
                               .ca_file = hub.ca_file,
                               .ca_folder = hub.ca_folder};
    const std::string url = server_url();
    std::string body;
    const auto receive = [&](const HttpResponse&, std::string_view piece) {
      return body.append(piece).size() < kMaxProcessListBytes;
    };
    int status = 0;
    try {
      status = HttpClient(settings)
                   .send({.url = url + "/api/ps",
                          .follow_redirects = false,
                          .patience_seconds = kServerPatienceSeconds,
                          .receive = receive})
                   .status;
    } catch (const NetworkError& error) {
      fail("no server answers at {}: {}; start `lanner serve`, or give --port or --url", url,
           error.what());
    }
    if (status == 401) fail("{} needs its key; give --api-key, or set LANNER_API_KEY", url);
    if (status != 200) fail("{}/api/ps answered with HTTP status {}", url, status);
    return parse_json(body, url + "/api/ps");
  }

  std::string host_ = "127.0.0.1", url_, key_;
  int port_ = 8000;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> ps_command() { return std::make_unique<Ps>(); }

}  // namespace lanner
