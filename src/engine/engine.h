#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "engine/load/model_plan.h"
#include "engine/load/model_text.h"
#include "engine/options.h"
#include "engine/request.h"
#include "engine/retrieval.h"
#include "engine/statistics.h"
#include "engine/stream.h"

namespace lanner {

// A loaded model, and the thread that runs it. Any thread may call any method.
//
//   Engine engine({.model = "HuggingFaceTB/SmolLM2-135M-Instruct"});
//   Stream stream = engine.submit({.prompt = engine.text().tokenizer.encode("One, two,")});
//   std::string text = stream.collect().choices[0].text;
class Engine {
 public:
  explicit Engine(const EngineOptions& options);
  // On a device that the caller has opened, instead of the one that the options name.
  Engine(const EngineOptions& options, std::unique_ptr<Device> device);
  ~Engine();

  // Renders, tokenizes and checks the request on the caller's thread, and queues it. Throws
  // InvalidRequest (PromptTooLong is one), Overloaded, or Error if the device has failed.
  Stream submit(Request request);
  // One request with a stream for each of `prompts`, which replace its own unless there are none.
  // It is queued whole or not at all, and gets one request's share of the batch.
  std::vector<Stream> submit(Request request, std::vector<std::vector<Token>> prompts);

  // For a model with that task. Each takes any number of inputs and waits for all their results.
  // They throw as submit does, or Cancelled.
  Embeddings embed(const EmbedRequest& request, const KeepWaiting& keep_waiting = {});
  Relevance rerank(const RerankRequest& request, const KeepWaiting& keep_waiting = {});

  // Refuses new requests from now on, and waits for the others. False if `timeout` passes first.
  bool drain(std::chrono::milliseconds timeout);
  // Every unfinished request finishes as Cancelled.
  void cancel_all();
  // False once the device has failed; every request fails from then on.
  bool healthy() const;
  Statistics statistics() const;

  // Empties the cache, and makes it about so large: at least one context, and at most its first
  // size. No weight is read. The statistics start again. There must be no stream, and no other call
  // meanwhile; if this throws, the engine can only be destroyed. Not for a sharded model.
  void resize_cache(int64_t bytes);

  const ModelText& text() const;
  const Model& model() const;
  const MemoryPlan& memory() const;
  const DeviceInfo& device() const;
  int context() const { return memory().limits.context; }

  struct Parts;
  Parts& parts() { return *parts_; }  // for the engine's own measurements

 private:
  Engine(const EngineOptions& options, Placement devices);

  std::unique_ptr<Parts> parts_;
};

}  // namespace lanner
