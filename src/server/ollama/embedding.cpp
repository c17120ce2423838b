// Ollama's /api/embed and /api/embeddings.

#include <chrono>

#include "base/float_list.h"
#include "base/json.h"
#include "server/ollama/ollama.h"
#include "server/ollama/ollama_reply.h"

namespace lanner {
namespace {

// An input that is too long is cut, unless the request says otherwise.
Embeddings embed_for_ollama(const RequestField& input, const RequestField& body,
                            const ServedModel& model, bool normalize) {
  if (input.json().empty() || (input.is_string() && input.string().empty())) return {.width = 1};
  const EmbedRequest request{
      .inputs = read_embedding_inputs(input),
      .truncate = body["truncate"].flag(true) ? std::optional(-1) : std::nullopt,
      .normalize = normalize,
      .dimensions = body["dimensions"].json() == 0
                        ? std::nullopt
                        : body["dimensions"].integer(1, model.engine.model().output_width()),
      .cache_owner = model.api_key,
      .adapter = model.adapter};
  return model.engine.embed(request, model.keep_waiting);
}

}  // namespace

RetrievalReply answer_ollama_embed(const RequestField& body, const ServedModel& model) {
  const auto began = std::chrono::steady_clock::now();
  const Embeddings embeddings = embed_for_ollama(body["input"], body, model, /*normalize=*/true);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
  std::string vectors;
  for (size_t i = 0; i < embeddings.size(); ++i) append_item(float_list(embeddings[i]), vectors);
  return {str(R"({{"model":{},"embeddings":[{}],"total_duration":{},"load_duration":{},)"
              R"("prompt_eval_count":{}}})",
              dump_json(model.name), vectors, nanoseconds_of(model.load_seconds + taken.count()),
              nanoseconds_of(model.load_seconds), embeddings.prompt_tokens),
          embeddings.prompt_tokens};
}

RetrievalReply answer_ollama_embeddings(const RequestField& body, const ServedModel& model) {
  body["prompt"].string_or_empty();  // it takes one text
  const Embeddings embeddings = embed_for_ollama(body["prompt"], body, model, /*normalize=*/false);
  return {str(R"({{"embedding":{}}})", float_list(embeddings.values)), embeddings.prompt_tokens};
}

}  // namespace lanner
