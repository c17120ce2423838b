#pragma once

#include <cstdint>
#include <memory>

#include "server/dialects.h"

namespace lanner {

// A reply to /api/chat: one JSON object, or by default a line of JSON for each piece.
std::unique_ptr<Reply> make_ollama_chat_reply(const RequestField& body, const Request& request,
                                              const ServedModel& model);
// The same for /api/generate. With `messages`, it ends with a `context` that continues them.
std::unique_ptr<Reply> make_ollama_generate_reply(const RequestField& body, const Request& request,
                                                  const ServedModel& model, Json messages);

// The messages of a `context` that such a reply gave. None if it is absent.
Json read_ollama_context(const RequestField& context);

inline int64_t nanoseconds_of(double seconds) { return static_cast<int64_t>(seconds * 1e9); }

}  // namespace lanner
