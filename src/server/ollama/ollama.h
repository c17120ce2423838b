#pragma once

#include <optional>
#include <string>

#include "server/dialects.h"
#include "server/routes/retrieval_routes.h"
#include "server/server_state.h"

// The routes of Ollama's API.

namespace lanner {

// generation.cpp
Translation translate_ollama_chat(const RequestField& body, const ServedModel& model);
Translation translate_ollama_generate(const RequestField& body, const ServedModel& model);

// embedding.cpp: /api/embed, and the older /api/embeddings.
RetrievalReply answer_ollama_embed(const RequestField& body, const ServedModel& model);
RetrievalReply answer_ollama_embeddings(const RequestField& body, const ServedModel& model);

// management.cpp
std::string list_ollama_models(const Lookup& lookup);
std::string list_loaded_models(const Lookup& lookup);
std::string show_ollama_model(const Lookup& lookup);
std::string pull_ollama_model(const Lookup& lookup);
std::string ollama_version(const Lookup& lookup);

// A chat with no messages, or a generation with no prompt, only loads or unloads its model.
bool only_loads(const RequestField& body);
std::string load_or_unload(const Lookup& lookup);
// A request's keep_alive in seconds; negative for ever.
std::optional<double> read_keep_alive(const RequestField& body);

}  // namespace lanner
