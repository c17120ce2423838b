#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "engine/load/adapter_set.h"
#include "engine/request.h"
#include "engine/run/job.h"
#include "program/backend.h"

namespace lanner {

// Does a request's slow work on its caller's thread: checking, rendering, tokenizing, compiling
// its grammar and decoding its images. Any number of threads may share one.
class JobMaker {
 public:
  // `text`, `adapters` and `budget` must outlive this and its jobs.
  JobMaker(const ModelText& text, const AdapterSet& adapters, int vocabulary_size,
           const Limits& limits, MemoryBudget& budget, const TilerOptions& images);

  // A job for each of `prompts`, or if there are none, one for the request's own chat or prompt.
  // Throws InvalidRequest, or Overloaded if other requests hold the memory that this one needs.
  std::vector<std::shared_ptr<Job>> make(Request request,
                                         std::vector<std::vector<Token>> prompts = {});

 private:
  struct PromptMarks {
    int resume_from, system_end;  // as in SequenceSpec
    std::vector<PromptSpan> spans;
  };

  void check(const Request& request) const;
  void check_tokens(std::span<const Token> tokens, std::string_view field) const;
  PromptMarks set_prompt(Job& job, Request& request) const;
  Sampling resolve(const SamplingOptions& options) const;
  SequenceSpec make_spec(const Request& request, CheckedRequest& checked) const;
  int reserve_memory(std::span<const std::shared_ptr<Job>> jobs, const Request& request,
                     const SequenceSpec& spec) const;
  void add_choices(Job& job, const Request& request, SequenceSpec spec);

  const ModelText& text_;
  const AdapterSet& adapters_;
  int vocabulary_size_;
  Limits limits_;
  MemoryBudget& budget_;
  ImageTiler tiler_;
  std::vector<Token> eos_tokens_, suppressed_tokens_;
  GrammarVocabulary grammar_vocabulary_;
  std::vector<uint32_t> unsuppressed_;  // a mask
  std::atomic<int64_t> shared_prompts_ = 0;
};

}  // namespace lanner
