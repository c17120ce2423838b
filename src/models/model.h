#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model_files.h"
#include "program/draft_head.h"
#include "program/program.h"

namespace lanner {

class Checkpoint;

// A model that embeds or reranks has no logits, and one output of picked rows.
enum class Task : uint8_t { Generate, Embed, Rerank };

inline const char* task_name(Task task) {
  constexpr const char* kNames[] = {"generate", "embed", "rerank"};
  return kNames[static_cast<int>(task)];
}

struct Tower;

struct Model {
  Program program;     // not yet fused; its weights keep the checkpoint's files open
  std::string family;  // as a config's model_type spells it
  int context_length;  // the positions that it was made for
  int vocabulary_size;
  Task task = Task::Generate;
  bool whole_inputs = false;  // a sequence must run in one step, as an encoder's does

  std::shared_ptr<const Tower> tower;  // null if it sees no images
  std::string why_no_tower = "this model reads only text";
  int whole_span_rows = 0;  // the most rows of an image that must run in one step
  std::string source;       // its path, for messages
  std::shared_ptr<const Checkpoint> predictor;  // its own checkpoint, if that has an MTP head
  std::optional<DraftHead> head;                // see drafters/drafters.h

  // Of an embedding, or 1 for a score.
  int output_width() const { return task == Task::Generate ? 0 : program.outputs[0].value.width; }
};

struct BuildOptions {
  std::string_view mix;     // if one is named, matrices are quantized as they are read
  int threads = 1;          // that do so
  int context = 0;          // the most tokens that a sequence will have; 0 for the model's own
  int image_tokens = 0;     // about the most rows for an image; 0 leaves any tower out
  std::string_view mmproj;  // a tower's file, in place of the model's own
  std::vector<std::filesystem::path> adapters;  // LowRank::adapter counts these
};

// Checks the config and the shape of every weight, and warns of tensors that it leaves unused.
// Reads no matrix.
Model build_model(const ModelFiles& files, const BuildOptions& options = {});

}  // namespace lanner
