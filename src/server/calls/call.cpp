#include "server/calls/call.h"

#include <algorithm>
#include <cctype>

#include "base/json.h"
#include "base/log_format.h"

namespace lanner {
namespace {

// The client's own, if it is short and could not be taken for more than one field of a log line.
std::string request_id(const ServerRequest& request) {
  constexpr size_t kMaxIdBytes = 128;
  const auto is_plain = [](unsigned char c) {
    return c < 0x80 &&
           (std::isalnum(c) || std::string_view("-_.:/+=@").find(c) != std::string::npos);
  };
  const std::string own = request.header("X-Request-Id");
  const bool usable =
      !own.empty() && own.size() <= kMaxIdBytes && std::ranges::all_of(own, is_plain);
  return usable ? own : new_id("req_");
}

// A decoded path may hold spaces, which would let a client forge the fields that follow it.
std::string as_log_field(std::string_view text) {
  constexpr size_t kMaxFieldBytes = 100;
  std::string field;
  for (const unsigned char c : text.substr(0, kMaxFieldBytes)) {
    field += c <= ' ' || c >= 0x7f ? str("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  return field;
}

}  // namespace

Call::Call(ServerState& state, Metrics& metrics, const ServerRequest& request)
    : id(request_id(request)),
      dialect(error_shape_of(request.path)),
      state_(state),
      metrics_(metrics),
      method_(request.method),
      path_(as_log_field(request.path)) {}

Call::~Call() {
  try {
    record();
  } catch (const std::bad_alloc&) {
    log_error("there was no memory to log a request");
  }
}

ServedModel Call::open(const ModelCard& card, const KeepWaiting& keep_waiting,
                       std::optional<double> idle_seconds) {
  model_ = card.name;
  adapter_ = card.adapter;
  const double began = seconds_so_far();
  Engine& engine = lease_.emplace(state_.pool.acquire(card, keep_waiting, idle_seconds)).engine();
  load_seconds_ = seconds_so_far() - began;
  return {.engine = engine,
          .text = engine.text(),
          .name = card.shown_name(),
          .adapter = card.adapter,
          .context = engine.context(),
          .load_seconds = load_seconds_,
          .api_key = api_key,
          .keep_waiting = keep_waiting,
          .defaults = state_.defaults,
          .responses = state_.responses};
}

Exchange& Call::start(Translation translation) {
  translation.request.cache_owner = api_key;
  translation.request.adapter = adapter_;
  return exchange_.emplace(lease_->engine(), std::move(translation));
}

ApiError Call::note_current_error() {
  ApiError error = current_api_error(lease_ ? &lease_->engine() : nullptr, dialect);
  status = error.status;
  // A JSON syntax error goes on to quote the body, which may be a prompt.
  const std::string_view reason = error.what();
  reason_ = str("{:.300}", reason.substr(0, reason.find("; last read")));
  return error;
}

double Call::seconds_so_far() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - arrived_).count();
}

void Call::record() {
  const double seconds = seconds_so_far();
  std::string line = str("{} {} {} {:.3f}s id={}", method_, path_, status, seconds, id);
  Json fields = {{"request_id", id},
                 {"method", method_},
                 {"path", path_},
                 {"status", status},
                 {"seconds", seconds}};
  if (exchange_) {
    const Usage usage = exchange_->usage();
    line += str(" prompt={} cached={} output={} first_token={:.3f}s", usage.prompt_tokens,
                usage.cached_tokens, usage.output_tokens, usage.seconds_to_first_token);
    fields.update({{"prompt_tokens", usage.prompt_tokens},
                   {"cached_tokens", usage.cached_tokens},
                   {"output_tokens", usage.output_tokens},
                   {"first_token_seconds", usage.seconds_to_first_token}});
    metrics_.count_generation(model_, {.usage = usage,
                                       .reasons = exchange_->finish_reasons(),
                                       .status = status,
                                       .seconds = seconds,
                                       .load_seconds = load_seconds_});
    exchange_.reset();
  }
  lease_.reset();
  if (retrieved_tokens) {
    line += str(" prompt={}", *retrieved_tokens);
    fields["prompt_tokens"] = *retrieved_tokens;
    metrics_.count_retrieval(model_, *retrieved_tokens, seconds);
  }
  if (!model_.empty()) {
    if (!state_.catalog.has_sole_model()) line += " model=" + as_log_field(model_);
    fields.update({{"model", model_}, {"load_seconds", load_seconds_}});
  }
  if (!adapter_.empty()) {
    line += " adapter=" + as_log_field(adapter_);
    fields["adapter"] = adapter_;
  }
  if (!reason_.empty()) {
    line += " error=" + dump_json(reason_);
    fields["error"] = reason_;
  }
  metrics_.count_request(route, status);
  const LogLevel level = status == 500                            ? LogLevel::Error
                         : status >= 400 && status != kClientLeft ? LogLevel::Warning
                                                                  : LogLevel::Info;
  // These two are asked for many times a second.
  if (level == LogLevel::Info && (route == "/health" || route == "/metrics")) return;
  log_with_fields(level, line, fields);
}

}  // namespace lanner
