// The input is a route and the body that is posted to it. No socket is opened.

#include <cstdlib>

#include "base/json.h"
#include "fuzz/fuzzing.h"
#include "server/router.h"

namespace lanner {
namespace {

// Answers with the model in this folder of $LANNER_FUZZ_MODELS.
struct ServedFolder {
  explicit ServedFolder(std::string_view name)
      : state({.models = {{"model",
                           {.model = str("{}/{}", std::getenv("LANNER_FUZZ_MODELS"), name),
                            .device = "reference",
                            .threads = 1,
                            .max_batch = 4}}},
               .responses = {.max_bytes = 1 << 20}}) {}

  ServerState state;
  Router router{state, {}};
};

}  // namespace

void fuzz(std::string_view input) {
  static ServedFolder decoder("decoder"), embedder("embedder"), reranker("reranker");
  const std::vector<std::string_view> parts = split_input(input, 2);
  const auto has = [&](std::string_view word) { return parts[0].find(word) != parts[0].npos; };
  ServedFolder& served = has("/embed") ? embedder : has("/rerank") ? reranker : decoder;
  // A client that leaves soon, so that a long answer costs no more than a short one.
  int patience = 8;
  const ServerResponse response =
      served.router.handle({.method = "POST",
                            .path = std::string(parts[0]),
                            .header = [](const char*) { return std::string(); },
                            .read_body = [&] { return std::string(parts[1]); },
                            .client_left = [&] { return --patience < 0; }});
  require(response.status < 500, "no request is an internal error");
  if (response.stream) {
    response.stream([&](std::string_view) { return --patience >= 0; });
  } else {
    require(Json::accept(response.body), "the reply is JSON");
  }
  require(served.state.pool.healthy(), "no request stops the engine");
}

}  // namespace lanner
