// A damaged file must give an Error or a checkpoint that can be read in full. These run under the
// sanitizers too, which catch what a wrong size would otherwise do quietly.

#include <gtest/gtest.h>

#include <fstream>

#include "base/error.h"
#include "base/os/input_file.h"
#include "base/os/process.h"
#include "checkpoint/file_region.h"
#include "checkpoint/gguf_file.h"
#include "models/files/open_checkpoint.h"
#include "models/quantize/quantize.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

class Damage : public testing::Test {
 protected:
  void SetUp() override {
    fs::create_directories(folder_);
    write("config.json", R"({"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2,
        "num_hidden_layers": 1, "vocab_size": 2, "intermediate_size": 8})");
    write("tokenizer.json", R"({"pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}})");
    const std::string header =
        R"({"embed_tokens.weight":{"dtype":"F16","shape":[2,32],"data_offsets":[0,128]},)"
        R"("layers.0.self_attn.k_proj.weight":{"dtype":"F16","shape":[16,32],"data_offsets":[128,1152]}})";
    std::string length(8, '\0');
    length[0] = static_cast<char>(header.size());
    write("model.safetensors", length + header + std::string(1152, '\x30'));
    safetensors_header_bytes_ = 8 + header.size();
  }

  void TearDown() override { fs::remove_all(folder_); }

  void write(const std::string& name, const std::string& bytes) const {
    fs::remove(folder_ / name);
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
  }

  static bool loads(const fs::path& model) {
    try {
      const ModelFiles files(model);
      files.generation_defaults();
      const Checkpoint checkpoint = open_checkpoint(files);
      for (const auto& [name, weight] : checkpoint.tensors()) weight.floats();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void damage_everywhere(const fs::path& model, const std::string& name,
                         size_t header_bytes) const {
    const std::string whole = read_file(folder_ / name, 1 << 20);
    ASSERT_TRUE(loads(model));
    // A GGUF may end in padding, which nothing needs.
    for (size_t length = 0; length + kGgufAlignment < whole.size(); length += 7) {
      write(name, whole.substr(0, length));
      ASSERT_FALSE(loads(model)) << "cut to " << length << " bytes";
    }
    int refused = 0;
    for (size_t at = 0; at < header_bytes; ++at) {
      for (const char byte : {'\0', '9', '\xff'}) {
        write(name, std::string(whole).replace(at, 1, 1, byte));
        refused += !loads(model);
      }
    }
    EXPECT_GT(refused, header_bytes);
  }

  const fs::path folder_ = fs::path(testing::TempDir()) / str("lanner-damage-{}", process_id());
  size_t safetensors_header_bytes_ = 0;
};

TEST_F(Damage, InSafetensors) {
  damage_everywhere(folder_, "model.safetensors", safetensors_header_bytes_);
}

TEST_F(Damage, InQuantizedSafetensors) {
  const auto try_out = [&](std::string_view scheme, const std::string& header) {
    write("config.json",
          str(R"({{"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2,
        "num_hidden_layers": 1, "vocab_size": 2, "quantization_config": {}}})",
              scheme));
    const std::string length = {static_cast<char>(header.size()), 0, 0, 0, 0, 0, 0, 0};
    write("model.safetensors", length + header + std::string(296, '\x30'));
    damage_everywhere(folder_, "model.safetensors", 8 + header.size());
  };
  const std::string scaling =
      R"("x.scales":{"dtype":"F16","shape":[2,8],"data_offsets":[256,288]},)"
      R"("x.qzeros":{"dtype":"I32","shape":[2,1],"data_offsets":[288,296]}})";
  try_out(R"({"quant_method": "awq", "group_size": 32})",
          R"({"x.qweight":{"dtype":"I32","shape":[64,1],"data_offsets":[0,256]},)" + scaling);
  try_out(R"({"quant_method": "gptq", "bits": 4, "group_size": 32})",
          R"({"x.qweight":{"dtype":"I32","shape":[8,8],"data_offsets":[0,256]},)" + scaling);
  try_out(R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})",
          R"({"x.weight":{"dtype":"U8","shape":[8,32],"data_offsets":[0,256]},)"
          R"("x.weight_scale":{"dtype":"F8_E4M3","shape":[8,4],"data_offsets":[256,288]},)"
          R"("x.weight_scale_2":{"dtype":"F32","shape":[],"data_offsets":[292,296]}})");
}

TEST_F(Damage, InGguf) {
  const fs::path path = folder_ / "model.gguf";
  write_quantized_gguf(ModelFiles(folder_), "q8_0", 1, path);
  const int64_t header_bytes = GgufFile(path).header.data_offset;
  damage_everywhere(path, "model.gguf", header_bytes);
}

TEST_F(Damage, AnExtentOfZeroHidesNoHugeOne) {
  using Shape = std::vector<int64_t>;
  FileRegion region{"empty", std::make_shared<InputFile>(folder_ / "model.safetensors")};
  for (const Shape& shape :
       {Shape{0, 1LL << 62}, Shape{1LL << 62, 0}, Shape{0, 1LL << 32, 1LL << 32}, Shape{0, -1}}) {
    EXPECT_THROW(region.set_shape(shape), Error);
  }
  region.set_shape(Shape{3, 0, 32});
  EXPECT_EQ(region.rows, 0);
  EXPECT_EQ(region.cols, 32);
}

TEST_F(Damage, AmongReadsThatAreCheckedOnceIsFound) {
  const InputFile file(folder_ / "model.safetensors");
  InputFile::check_once_after([&] { EXPECT_EQ(file.text(file.size() - 2, 2), "00"); });
  bool has_read = false;
  const auto read_then_grow = [&] {
    file.text(0, 8);
    fs::resize_file(folder_ / "model.safetensors", file.size() + 1);
    has_read = file.text(0, 8).size() == 8;
  };
  EXPECT_THROW(InputFile::check_once_after(read_then_grow), Error);
  EXPECT_TRUE(has_read);
  EXPECT_THROW(file.text(0, 8), Error);
}

TEST_F(Damage, AfterOpeningIsAnErrorAndNoSignal) {
  const Checkpoint checkpoint = open_checkpoint(ModelFiles(folder_));
  fs::resize_file(folder_ / "model.safetensors", 10);
  EXPECT_THROW(checkpoint.tensor("embed_tokens.weight").floats(), Error);
}

TEST_F(Damage, AfterOpeningLeavesAGgufsKeysAsTheyWere) {
  const fs::path path = folder_ / "model.gguf";
  write_quantized_gguf(ModelFiles(folder_), "q8_0", 1, path);
  const ModelFiles files(path);
  fs::resize_file(path, 0);
  EXPECT_EQ(files.gguf()->strings("tokenizer.ggml.tokens").at(1), "aa");
}

}  // namespace
}  // namespace lanner
