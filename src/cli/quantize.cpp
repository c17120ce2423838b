#include "models/quantize/quantize.h"

#include "base/json.h"
#include "base/os/machine.h"
#include "base/progress.h"
#include "checkpoint/model_files.h"
#include "cli/options.h"
#include "cli/output.h"
#include "hub/hub.h"
#include "models/model.h"

namespace lanner {
namespace {

class Quantize final : public Command {
 public:
  Quantize()
      : Command("quantize", "Write a model as a smaller GGUF file",
                {"lanner quantize HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --to q8_0"}) {
    add({
        model_argument(model_),
        {"OUT", "", "The GGUF file to write", text(path_)},
        choice_option("--to", "FORMAT", "The format", gguf_mix_names(), text(mix_)),
        loading_option("threads", options_),
        json_flag(json_),
    });
  }

  void run() override {
    if (mix_.empty()) fail<UsageError>("--to is required, such as --to q4_k_m");
    const ModelFiles files(locate_model(model_));
    build_model(files);  // a model that would not run is not worth writing
    const auto mmproj = write_quantized_gguf(
        files, mix_, options_.threads ? options_.threads : usable_cores(), path_);
    const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path_));
    Json result = {{"path", path_}, {"format", mix_}, {"bytes", bytes}};
    if (mmproj) result["mmproj"] = mmproj->string();
    if (json_) return print_json(result);
    print(str("{}: {} as {}\n", path_, format_bytes(bytes), mix_));
    if (mmproj) print(str("{}: its vision tower\n", mmproj->string()));
  }

 private:
  std::string model_, path_, mix_;
  EngineOptions options_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> quantize_command() { return std::make_unique<Quantize>(); }

}  // namespace lanner
