#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/model_files.h"

namespace lanner {

// How a model turns an input into one vector or one score, as sentence-transformers' files or a
// GGUF's keys say.
struct RetrievalConfig {
  std::string pooling = "mean";  // or "cls" or "lasttoken"; or "score" for a cross-encoder
  bool normalize = false;        // an embedding, to length 1
  bool sigmoid = false;          // of a score
  int max_tokens = 0;            // 0 for as many as the model has positions
  int dimensions = 0;            // the first so many of an embedding; 0 for all
  std::map<std::string, std::string> prompts;  // by name: text that goes before an input
  std::string default_prompt;

  // Projections of the pooled vector, in order. The tensors are dense_2, dense_3 and so on.
  struct Dense {
    std::string folder;  // empty in a GGUF
    bool tanh = false;
  };
  std::vector<Dense> dense;

  // A decoder that reranks reads a pair as one text, and scores it by the logit of the first answer
  // less that of any second. A GGUF has their rows of the head as cls.output, and its own text.
  bool judges = false;
  std::vector<int64_t> answers;
  std::string pair_text;  // with {query} and {document}; else the chat template makes it
  std::string template_variables = "{}";  // as JSON
};

// Nothing for a model that generates text. Refuses what lanner cannot compute. Reads no weights.
std::optional<RetrievalConfig> read_retrieval_config(const ModelFiles& files);

}  // namespace lanner
