#include "engine/engine.h"

#include "engine/engine_parts.h"
#include "engine/run/stream_reader.h"
#include "engine/run/task_check.h"

namespace lanner {

Engine::~Engine() = default;

Stream Engine::submit(Request request) { return std::move(submit(std::move(request), {}).front()); }

std::vector<Stream> Engine::submit(Request request, std::vector<std::vector<Token>> prompts) {
  require_task(model(), Task::Generate);
  const auto jobs = parts_->job_maker->make(std::move(request), std::move(prompts));
  std::vector<Stream> streams;
  streams.reserve(jobs.size());
  for (const auto& job : jobs) {
    if (parts_->keeper) job->stored = parts_->keeper->fetch(job->generations.front().spec);
    streams.emplace_back(std::make_unique<Stream::Reader>(*parts_->loop, job));
  }
  parts_->loop->submit(jobs);
  return streams;
}

Embeddings Engine::embed(const EmbedRequest& request, const KeepWaiting& keep_waiting) {
  require_task(model(), Task::Embed);
  return parts_->retriever->embed(request, keep_waiting);
}

Relevance Engine::rerank(const RerankRequest& request, const KeepWaiting& keep_waiting) {
  require_task(model(), Task::Rerank);
  return parts_->retriever->rerank(request, keep_waiting);
}

bool Engine::drain(std::chrono::milliseconds timeout) { return parts_->loop->drain(timeout); }
void Engine::cancel_all() { parts_->loop->cancel_all(); }
bool Engine::healthy() const { return parts_->loop->healthy(); }
Statistics Engine::statistics() const { return parts_->loop->statistics(); }

const ModelText& Engine::text() const { return *parts_->text; }
const Model& Engine::model() const { return parts_->plan.model; }
const MemoryPlan& Engine::memory() const { return parts_->plan.memory; }
const DeviceInfo& Engine::device() const { return parts_->device; }

}  // namespace lanner
