#include "server/router.h"

#include <optional>
#include <variant>

#include "base/json.h"
#include "engine/run/task_check.h"
#include "server/calls/call.h"
#include "server/ollama/ollama.h"
#include "server/openai/stored_responses.h"
#include "server/openapi.h"
#include "server/page/chat_page.h"
#include "server/routes/queries.h"
#include "server/routes/retrieval_routes.h"

namespace lanner {
namespace {

// The first three need their model loaded.
using Translator = Translation (*)(const RequestField& body, const ServedModel& model);
using Query = std::string (*)(const RequestField& body, const ServedModel& model);
using Retrieval = RetrievalReply (*)(const RequestField& body, const ServedModel& model);
using Listing = std::string (*)(const Lookup& lookup);
using Page = ServerResponse (Router::*)() const;
using File = ServerResponse (*)(std::string_view path);

ServerResponse error_response(const ApiError& error, ErrorShape shape) {
  ServerResponse response = {.status = error.status, .body = error.body(shape)};
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

// Nothing unless the path fits the pattern. Then, its part in the place of any final {name}.
std::optional<std::string_view> argument_of(std::string_view path, std::string_view pattern) {
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  const std::string_view start = pattern.substr(0, pattern.find('{'));
  if (start == pattern ? path != pattern : !path.starts_with(start)) return std::nullopt;
  return path.substr(start.size());
}

}  // namespace

struct Router::Route {
  std::string_view method, path;
  std::variant<Translator, Query, Retrieval, Listing, Page, File> handler;
  std::optional<Task> task;  // that its model must have
};

const Router::Route& Router::find_route(const ServerRequest& request) {
  static const Route routes[] = {
      {"POST", "/v1/chat/completions", translate_chat_completion, Task::Generate},
      {"POST", "/v1/completions", translate_completion, Task::Generate},
      {"POST", "/v1/responses", translate_response, Task::Generate},
      {"GET", "/v1/responses/{id}", get_response},
      {"DELETE", "/v1/responses/{id}", delete_response},
      {"POST", "/v1/messages", translate_message, Task::Generate},
      {"POST", "/v1/messages/count_tokens", count_message_tokens},
      {"POST", "/infill", translate_infill, Task::Generate},
      {"POST", "/v1/embeddings", answer_embeddings, Task::Embed},
      {"POST", "/v1/rerank", answer_rerank, Task::Rerank},
      {"POST", "/v2/rerank", answer_rerank, Task::Rerank},
      {"POST", "/rerank", answer_rerank, Task::Rerank},
      {"GET", "/v1/models", list_models},
      {"GET", "/v1/models/{model}", describe_model},
      {"POST", "/tokenize", tokenize},
      {"POST", "/detokenize", detokenize},
      {"GET", "/tokenizer_info", tokenizer_info},
      {"POST", "/api/chat", translate_ollama_chat, Task::Generate},
      {"POST", "/api/generate", translate_ollama_generate, Task::Generate},
      {"POST", "/api/embed", answer_ollama_embed, Task::Embed},
      {"POST", "/api/embeddings", answer_ollama_embeddings, Task::Embed},
      {"GET", "/api/tags", list_ollama_models},
      {"GET", "/api/ps", list_loaded_models},
      {"POST", "/api/show", show_ollama_model},
      {"POST", "/api/pull", pull_ollama_model},
      {"GET", "/api/version", ollama_version},
      {"GET", "/version", server_version},
      {"GET", "/health", &Router::health},
      {"GET", "/metrics", &Router::metrics},
      {"GET", "/openapi.json", &Router::openapi},
      {"GET", "/", chat_page_response},
      {"GET", "/page/{file}", chat_page_response},
  };
  const Route* other_method = nullptr;
  for (const Route& route : routes) {
    if (!argument_of(request.path, route.path)) continue;
    if (route.method == (request.method == "HEAD" ? "GET" : request.method)) return route;
    if (!other_method) other_method = &route;
  }
  if (other_method) {
    throw ApiError(405, str("{} takes {} requests", other_method->path, other_method->method));
  }
  throw ApiError(404, str("there is no route {:.100}; /openapi.json lists them", request.path));
}

ServerResponse Router::handle(const ServerRequest& request) {
  const auto call = std::make_shared<Call>(state_, metrics_, request);
  ServerResponse response;
  try {
    response = answer(request, call);
    if (!response.stream) call->status = response.status;
  } catch (const std::exception&) {
    response = error_response(call->note_current_error(), call->dialect);
  }
  response.headers.emplace_back("X-Request-Id", call->id);
  // Where Anthropic's SDK looks for it.
  if (call->dialect == ErrorShape::Anthropic) response.headers.emplace_back("Request-Id", call->id);
  access_.add_cors_headers(request, response);
  return response;
}

ServerResponse Router::answer(const ServerRequest& request, const std::shared_ptr<Call>& call) {
  access_.check_browser(request);
  if (request.method == "OPTIONS") return {.status = 204};  // a browser asks without the key
  const bool is_public = request.path == "/health" || is_chat_page_path(request.path) ||
                         (request.path == "/metrics" && access_.public_metrics);
  if (!is_public) call->api_key = access_.check_key(request);

  const Route& route = find_route(request);
  call->route = route.path;
  if (const Page* page = std::get_if<Page>(&route.handler)) return (this->**page)();
  if (const File* file = std::get_if<File>(&route.handler)) return (*file)(request.path);

  const KeepWaiting keep_waiting = [&] {
    request.release_small_body();
    if (request.client_left()) throw ApiError(kClientLeft, "the client left");
    return true;
  };
  Translation translation;
  {  // The body can be large, and a reply can take minutes.
    Json json =
        route.method == "POST" ? parse_json(request.read_body(), "the body") : Json::object();
    if (route.task == Task::Generate || !route.task) state_.defaults.fill_in(json, call->dialect);
    const RequestField body(json);
    const Lookup lookup{state_, body, *argument_of(request.path, route.path), call->api_key,
                        keep_waiting};
    if (const Listing* listing = std::get_if<Listing>(&route.handler)) {
      return {.body = (*listing)(lookup)};
    }
    const bool is_ollama = call->dialect == ErrorShape::Ollama;
    if (is_ollama && route.task == Task::Generate && only_loads(body)) {
      return {.body = load_or_unload(lookup)};
    }

    // A request for the wrong kind of model must not push another one out.
    const ModelCard card = state_.card_for(body, route.task);
    if (route.task)
      require_task({.family = card.summary.family, .task = card.summary.task}, *route.task);
    const ServedModel model =
        call->open(card, keep_waiting, is_ollama ? read_keep_alive(body) : std::nullopt);
    if (const Query* query = std::get_if<Query>(&route.handler)) {
      return {.body = (*query)(body, model)};
    }
    if (const Retrieval* retrieval = std::get_if<Retrieval>(&route.handler)) {
      RetrievalReply reply = (*retrieval)(body, model);
      call->retrieved_tokens = reply.prompt_tokens;
      return {.body = std::move(reply.body)};
    }
    translation = std::get<Translator>(route.handler)(body, model);
    take_images(translation.request, model.text, model.image_sources());
  }
  return generate(std::move(translation), request, call);
}

ServerResponse Router::generate(Translation translation, const ServerRequest& request,
                                const std::shared_ptr<Call>& call) {
  Exchange& exchange = call->start(std::move(translation));
  request.release_body();
  if (!exchange.reply().streamed()) {
    if (!exchange.run(request.client_left, nullptr)) throw ApiError(kClientLeft, "the client left");
    return {.body = exchange.reply().take()};
  }
  const auto stream = [call, &exchange,
                       client_left = request.client_left](const HttpWriter& write) {
    try {
      if (exchange.run(client_left, write)) call->status = 200;
    } catch (const std::exception&) {
      exchange.reply().fail(call->note_current_error());
      write(exchange.reply().take());
    }
  };
  return {.content_type = std::string(exchange.reply().stream_type()),
          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
          .stream = stream};
}

ServerResponse Router::health() const {
  if (!state_.pool.healthy()) throw ApiError(503, "the device has failed");
  if (draining_) throw ApiError(503, "the server is shutting down");
  return {.body = R"({"status":"ok"})"};
}

ServerResponse Router::metrics() const {
  return {.body = metrics_.report(state_.pool.statuses()),
          .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

ServerResponse Router::openapi() const { return {.body = openapi_description()}; }

void Router::begin_draining() {
  state_.pool.begin_draining();  // first, so that once /health says so, requests are refused
  draining_ = true;
}

}  // namespace lanner
