#pragma once

#include "checkpoint/gguf_writer.h"
#include "models/family.h"

namespace lanner {

// Turns a config into a GGUF's keys. A family's `gguf.write` gets it with the shared keys written.
class GgufKeyWriter {
 public:
  // `tensors` have their GGUF names. They gain the rope divisors that stand in for some keys.
  GgufKeyWriter(const Config& config, Tensors& tensors, MetadataWriter& metadata);

  const Config& config;
  const Family& family;
  MetadataWriter& metadata;

  // Writes all of the config. What GGUF cannot say goes into a key of lanner's own, with a warning,
  // since other programs will ignore it.
  void write_all();
  // Writes only the keys that need care when the rest are copied from another GGUF.
  void write_layer_count_and_gain();

  // `name` with the architecture's prefix.
  std::string key(std::string_view name) const;
  void set_size(std::string_view name, double size);
  // A list with `size` for each layer of these types, and 0 for the rest.
  void set_by_layer(std::string_view name, int size, std::initializer_list<std::string_view> types);
  // The keys that depend on the size of a full-attention layer's heads, rope's among them.
  void write_heads(int head_size);
  // For a family whose rope turns by an image's three axes.
  void write_rope_sections();
  Config rope(std::string_view layer_type) const;

 private:
  bool any_slides() const;
  bool has_window_key() const;
  void copy(const Config& from, const KeyPair& pair);
  void write_patch();

  Tensors& tensors_;
};

}  // namespace lanner
