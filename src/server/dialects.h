#pragma once

#include <memory>
#include <string>
#include <vector>

#include "api/request/images.h"
#include "engine/engine.h"
#include "server/openai/response_store.h"
#include "server/reply.h"
#include "server/request_defaults.h"
#include "text/chat/request_field.h"

namespace lanner {

// A loaded model, as one request sees it.
struct ServedModel {
  Engine& engine;
  const ModelText& text;
  std::string name;     // as replies give it
  std::string adapter;  // empty for none
  int context;
  double load_seconds;  // that the request waited for it

  const std::string& api_key;
  const KeepWaiting& keep_waiting;
  const ServerDefaults& defaults;
  ResponseStore& responses;

  ImageSources image_sources() const { return {.hosts = defaults.image_hosts}; }
};

// An HTTP request in the engine's terms, and the way back to the client's.
struct Translation {
  Request request;
  std::unique_ptr<Reply> reply;
  std::vector<std::vector<Token>> prompts;  // unless it is a chat, it is made once for each
};

// These throw InvalidRequest. The result does not refer to `body`.
Translation translate_chat_completion(const RequestField& body, const ServedModel& model);
Translation translate_completion(const RequestField& body, const ServedModel& model);
Translation translate_response(const RequestField& body, const ServedModel& model);
Translation translate_message(const RequestField& body, const ServedModel& model);
Translation translate_infill(const RequestField& body, const ServedModel& model);

// Only the conversation, as Request::chat has it.
Json chat_of_message(const RequestField& body);

}  // namespace lanner
