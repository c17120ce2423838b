#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/load/adapter_set.h"
#include "engine/run/loop.h"
#include "models/files/retrieval_config.h"

namespace lanner {

// Embeds and reranks, on its callers' threads: it tokenizes and checks all of a request's inputs,
// hands them to the loop a few steps' worth at a time, so that a large request does not hold up a
// small one, and finishes the results. Any number of threads may share one.
class Retriever {
 public:
  // `max_requests` may be under way at once.
  Retriever(RetrievalConfig config, const ModelPlan& plan, const ModelText& text,
            const AdapterSet& adapters, Loop& loop, MemoryBudget& budget, int max_requests);

  Embeddings embed(const EmbedRequest& request, const KeepWaiting& keep_waiting);
  Relevance rerank(const RerankRequest& request, const KeepWaiting& keep_waiting);

 private:
  const std::string& prompt_named(const std::optional<std::string>& name) const;
  std::vector<TypedTokens> encoder_pairs(const RerankRequest& request) const;
  std::vector<TypedTokens> decoder_pairs(const RerankRequest& request) const;
  size_t room(std::optional<int> truncate, size_t special_tokens) const;
  void check(TypedTokens& input, std::string_view kind, size_t index) const;

  std::vector<float> run(std::span<TypedTokens> inputs, const AdapterChoice& chosen,
                         const KeepWaiting& keep_waiting);
  std::shared_ptr<Job> take_job(std::span<TypedTokens>& inputs, const AdapterChoice& chosen,
                                std::shared_ptr<CheckedRequest> request) const;

  RetrievalConfig config_;
  std::array<std::string, 3> around_pair_;  // for a decoder: the text before, between and after
  const ModelPlan& plan_;
  const ModelText& text_;
  const AdapterSet& adapters_;
  Loop& loop_;
  MemoryBudget& budget_;
  int64_t token_types_;  // that the model tells apart
  int max_requests_;
  std::atomic<int> requests_ = 0;
};

}  // namespace lanner
