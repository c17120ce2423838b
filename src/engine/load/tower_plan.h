#pragma once

#include <memory>
#include <string>
#include <vector>

#include "program/model_memory.h"

namespace lanner {

struct EngineOptions;
struct Model;
struct ModelPlan;
struct ModelText;

// Where a model's tower runs, and what it takes there for the largest image.
struct TowerPlan {
  // A tower on a CPU has threads of its own. Null if it runs on the model's GPU.
  std::unique_ptr<Device> cpu;
  Program program;  // fused
  Limits limits;
  std::vector<int> pages;
  int64_t weight_bytes = 0, bytes = 0;  // the second counts everything
  std::string device_name;
};

// For a model that is placed, and has no memory plan yet. The tower goes on the model's device if
// that leaves room for a typical context, else on the CPU, and else it is left out.
void place_tower(ModelPlan& plan, const EngineOptions& options);

// Afterwards, puts what the tower takes of the model's device into the memory plan.
void count_tower(ModelPlan& plan);

// Lets `text` make prompts with images, or tells it why it cannot.
void introduce_tower(const Model& model, ModelText& text);

// Null for a plan with no tower.
std::unique_ptr<Executor> load_tower(const ModelPlan& plan, ModelMemory& memory);

}  // namespace lanner
