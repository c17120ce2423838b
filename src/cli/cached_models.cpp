// The commands `list` and `rm`.

#include "hub/cached_models.h"

#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/options.h"
#include "cli/output.h"

namespace lanner {
namespace {

class List final : public Command {
 public:
  List() : Command("list", "List the downloaded models that lanner can run", {"lanner list"}) {
    add({json_flag(json_)});
  }

  void run() override {
    Json models = Json::array();
    std::vector<TableRow> rows = {{"model", "task", "format", "size"}};
    for (const auto& [id, path, summary] : CacheScanner().scan()) {
      models.push_back({{"model", id.spelling()},
                        {"bytes", summary.file_bytes},
                        {"task", task_name(summary.task)},
                        {"family", summary.family},
                        {"format", summary.format},
                        {"path", path.string()}});
      rows.push_back({printable(id.spelling()), task_name(summary.task), summary.format,
                      format_bytes(summary.file_bytes)});
    }
    if (json_) return print_json({{"models", models}});
    models.empty() ? log_info("the cache has no model; `lanner pull MODEL` downloads one")
                   : print(format_table(rows, 3));
  }

 private:
  bool json_ = false;
};

class Remove final : public Command {
 public:
  Remove()
      : Command(
            "rm", "Delete a model from Hugging Face's cache",
            {"lanner rm HuggingFaceTB/SmolLM2-135M-Instruct", "lanner rm owner/name-GGUF:Q8_0"}) {
    add({{"MODEL", "", "A name that `lanner list` shows", text(model_)}, json_flag(json_)});
  }

  void run() override {
    const int64_t bytes = remove_cached_model(model_);
    json_ ? print_json({{"model", model_}, {"bytes", bytes}})
          : print(str("deleted {}, which frees {}\n", printable(model_), format_bytes(bytes)));
  }

 private:
  std::string model_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> list_command() { return std::make_unique<List>(); }
std::unique_ptr<Command> rm_command() { return std::make_unique<Remove>(); }

}  // namespace lanner
