// Shows the Python tests what the checkpoint library makes of a model.
//
//   locate MODEL [text]        prints its path
//   dump MODEL FLOATS [MIX]    prints its config and tensors, and writes their values to FLOATS
//   quantize MODEL OUT MIX     writes a GGUF

#include <fstream>
#include <iostream>

#include "base/error.h"
#include "base/json.h"
#include "hub/hub.h"
#include "models/files/open_checkpoint.h"
#include "models/quantize/quantize.h"

namespace lanner {
namespace {

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

void dump(const ModelFiles& files, const Checkpoint& checkpoint, const std::string& floats_path) {
  std::ofstream floats(floats_path, std::ios::binary);
  Json tensors = Json::array();
  for (const auto& [name, weight] : checkpoint.tensors()) {
    tensors.push_back({name, weight.encoding().name(), weight.rows, weight.cols});
    const std::vector<float> values = weight.floats();
    floats.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
  }
  const GenerationDefaults defaults = files.generation_defaults();
  std::cout << dump_json({{"config", checkpoint.config().json()},
                          {"tensors", tensors},
                          {"eos", defaults.eos_tokens},
                          {"suppress", defaults.suppress_tokens},
                          {"temperature", or_null(defaults.temperature)},
                          {"top_k", or_null(defaults.top_k)}});
}

void run(const std::vector<std::string>& arguments) {
  const std::string &command = arguments.at(0), &model = arguments.at(1);
  if (command == "locate") {
    std::cout
        << locate_model(model, arguments.size() > 2 ? Fetch::TextOnly : Fetch::Everything).string();
    return;
  }
  const ModelFiles files(locate_model(model));
  if (command == "quantize") {
    write_quantized_gguf(files, arguments.at(3), 2, arguments.at(2));
    return;
  }
  const Checkpoint checkpoint = open_checkpoint(files);
  dump(files, arguments.size() > 3 ? quantized(checkpoint, arguments[3], 3) : checkpoint,
       arguments.at(2));
}

}  // namespace
}  // namespace lanner

int main(int argc, char** argv) {
  try {
    lanner::run({argv + 1, argv + argc});
  } catch (const lanner::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
