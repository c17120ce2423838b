#pragma once

#include <string>
#include <vector>

#include "server/dialects.h"

// OpenAI's /v1/embeddings and vLLM's /v1/rerank.

namespace lanner {

struct RetrievalReply {
  std::string body;
  int64_t prompt_tokens;
};

// Each waits for the engine, and throws as it does.
RetrievalReply answer_embeddings(const RequestField& body, const ServedModel& model);
RetrievalReply answer_rerank(const RequestField& body, const ServedModel& model);

// A string or a list of ids, or a list of either.
std::vector<EmbedInput> read_embedding_inputs(const RequestField& field);

}  // namespace lanner
