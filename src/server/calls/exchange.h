#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/engine.h"
#include "server/dialects.h"
#include "server/http/http.h"

namespace lanner {

// One HTTP request's work in the engine. Destroying it cancels what is unfinished.
class Exchange {
 public:
  // Submits it, and throws as Engine::submit does.
  Exchange(Engine& engine, Translation translation);

  // Feeds the reply to its end. A streamed one is passed to `write` as it grows, with all that is
  // ready in one call. Returns false if the client leaves first, and throws if the engine fails.
  bool run(const std::function<bool()>& client_left, const HttpWriter& write);

  Reply& reply() { return *reply_; }
  // Summed over the prompts.
  Usage usage() const;
  // Of each choice that has finished.
  const std::vector<FinishReason>& finish_reasons() const { return finish_reasons_; }

 private:
  bool forward_events();

  std::unique_ptr<Reply> reply_;
  int choices_per_stream_;
  std::vector<Stream> streams_;
  std::vector<FinishReason> finish_reasons_;
};

}  // namespace lanner
