#include "checkpoint/quantized/quantized_tensors.h"

#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "base/sizes.h"
#include "checkpoint/quantized/quantized_matrix.h"
#include "quant/views.h"

namespace lanner {
namespace {

using Shape = std::vector<int64_t>;

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += str("{}{}", text.empty() ? "" : ", ", extent);
  return str("[{}]", text);
}

[[noreturn]] void refuse_shape(const StoredTensor& tensor, const Shape& expected) {
  fail("{} has shape {}, but the quantization config implies {}", tensor.region.description(),
       shape_text(tensor.shape), shape_text(expected));
}

void require_shape(const StoredTensor& tensor, const Shape& expected) {
  if (tensor.shape != expected) refuse_shape(tensor, expected);
}

void require_type(const StoredTensor& tensor, std::initializer_list<std::string_view> types) {
  if (std::ranges::count(types, tensor.dtype) > 0) return;
  fail("{} is stored as {:.20}, but should be {}", tensor.region.description(), tensor.dtype,
       *types.begin());
}

bool serves_activations(std::string_view name) {
  constexpr std::string_view kEndings[] = {".input_scale",      ".input_global_scale",
                                           ".input_zero_point", ".input_scale_ub",
                                           "_input_scale",      "activation_scale",
                                           ".output_scale",     ".output_zero_point",
                                           ".q_scale",          ".k_scale",
                                           ".v_scale",          ".kv_scale",
                                           ".prob_scale",       ".q_zero_point",
                                           ".k_zero_point",     ".v_zero_point"};
  return std::ranges::any_of(kEndings, [&](auto ending) { return name.ends_with(ending); });
}

bool is_by_columns(const Scheme& scheme) {
  return scheme.kind == Scheme::Kind::Awq || scheme.kind == Scheme::Kind::Gptq;
}

Shape scale_shape(const QuantizedMatrix& m) {
  const int64_t groups = ceil_div<int64_t>(m.inputs, m.scheme.cols);
  if (is_by_columns(m.scheme)) return {groups, m.outputs};
  Shape shape = {ceil_div<int64_t>(m.outputs, m.scheme.rows), groups};
  if (m.codes.shape.size() == 3) shape.insert(shape.begin(), m.stack);
  return shape;
}

// Writers leave out the last extents where they are 1, and ModelOpt puts a 1 after each.
bool has_scale_shape(const StoredTensor& tensor, const QuantizedMatrix& m) {
  Shape shape = scale_shape(m);
  if (is_by_columns(m.scheme)) return tensor.shape == shape;
  if (shape.size() == 2 && tensor.shape == Shape{shape[0], 1, shape[1], 1}) return true;
  while (shape != tensor.shape && !shape.empty() && shape.back() == 1) shape.pop_back();
  return shape == tensor.shape;
}

[[noreturn]] void refuse_tensor(const StoredTensor& tensor) {
  fail("{} belongs to a kind of quantization that lanner lacks", tensor.region.description());
}

// Finds and checks the tensors of one matrix.
class MatrixFinder {
 public:
  MatrixFinder(StoredTensors& stored, Contents contents, const std::string& codes_name)
      : stored_(stored), has_contents_(contents == Contents::Present), name_(codes_name) {
    m_.codes = std::move(stored.extract(codes_name).mapped());
    if (name_.ends_with(".qweight")) name_.erase(name_.size() - 7, 1);
    if (name_.ends_with("_packed")) name_.resize(name_.size() - 7);
  }

  // Such as "layers.0.mlp.up_proj.weight".
  const std::string& name() const { return name_; }

  QuantizedMatrix find(std::span<const Scheme> schemes) {
    const StoredTensor& codes = m_.codes;
    const bool by_columns = codes.region.name.ends_with(".qweight");
    if (codes.shape.size() != 2 && (codes.shape.size() != 3 || by_columns)) {
      fail("{} has shape {}, which is not a matrix's", codes.region.description(),
           shape_text(codes.shape));
    }
    if (by_columns) {
      m_.scales = require(module() + "scales");
      m_.zeros = require(module() + "qzeros");
      group_indices_ = take(module() + "g_idx");
    } else {
      m_.scales =
          require(name_ + (stored_.contains(name_ + "_scale_inv") ? "_scale_inv" : "_scale"));
      m_.zeros = take(name_ + "_zero_point");
      group_indices_ = take(name_ + "_g_idx");
      unpacked_shape_ = take(name_ + "_shape");
    }
    choose(schemes, by_columns);
    check_types();
    check_zeros();
    refuse_the_rest();
    return m_;
  }

  // The inputs sorted by group, or nothing if they already are.
  std::vector<int32_t> order() const {
    if (!group_indices_ || !has_contents_) return {};
    const std::vector<int64_t> groups = group_indices_->integers(0, m_.inputs);
    const int64_t size = m_.scheme.cols, count = ceil_div(m_.inputs, size);
    if (std::ranges::count(groups, -1) == m_.inputs) return {};  // never filled in
    std::vector<int32_t> order(m_.padded_inputs());
    std::iota(order.begin(), order.end(), 0);
    std::vector<int64_t> seen(count);
    for (int32_t input = 0; input < m_.inputs; ++input) {
      const int64_t g = groups[input];
      if (g < 0 || g >= count || seen[g] == std::min(size, m_.inputs - g * size)) {
        fail("{} does not divide the inputs into groups of {}",
             group_indices_->region.description(), std::min(size, m_.inputs));
      }
      order[g * size + seen[g]++] = input;
    }
    if (std::ranges::is_sorted(order)) order.clear();
    return order;
  }

 private:
  using enum Scheme::Kind;

  // What the names of the matrix's other tensors start with.
  std::string module() const {
    return name_.ends_with(".weight") ? name_.substr(0, name_.size() - 6) : name_ + "_";
  }

  std::optional<StoredTensor> take(const std::string& name) {
    auto node = stored_.extract(name);
    return node ? std::optional(std::move(node.mapped())) : std::nullopt;
  }

  [[noreturn]] void refuse_missing(const std::string& name) const {
    fail("{} needs the tensor {}, which is missing", m_.codes.region.description(), name);
  }

  StoredTensor require(const std::string& name) {
    std::optional<StoredTensor> tensor = take(name);
    if (!tensor) refuse_missing(name);
    return std::move(*tensor);
  }

  // The matrix as it would be under `scheme`, if that stores its codes in this way.
  std::optional<QuantizedMatrix> under(const Scheme& scheme, bool by_columns) const {
    const auto& [region, dtype, shape] = m_.codes;
    const bool is_fp4 = scheme.kind == Nvfp4 || scheme.kind == Mxfp4;
    const bool has_type = scheme.kind == Fp8 ? dtype == "F8_E4M3"
                          : is_fp4           ? dtype == "U8"
                                             : dtype == "I32" || (dtype == "I8" && !by_columns);
    if (!has_type || is_by_columns(scheme) != by_columns) return std::nullopt;
    QuantizedMatrix m = m_;
    m.scheme = scheme;
    const int in_an_element = dtype == "I8" ? 1 : 8 * m.codes.element_bytes() / scheme.bits;
    m.stack = shape.size() == 3 ? shape[0] : 1;
    m.outputs = shape[shape.size() - 2];
    m.inputs = shape.back() * in_an_element;
    if (scheme.kind == Awq) std::swap(m.inputs, m.outputs);
    if (scheme.kind == Gptq)
      std::tie(m.inputs, m.outputs) = std::pair(shape[0] * in_an_element, shape[1]);
    return m;
  }

  // Only this tells 4-bit codes from half as many of 8 bits, and a word's padding from weights.
  void apply_unpacked_shape(std::vector<QuantizedMatrix>& candidates) const {
    if (!unpacked_shape_) return;
    require_type(*unpacked_shape_, {"I64", "I32"});
    require_shape(*unpacked_shape_, {std::ssize(m_.codes.shape)});
    if (!has_contents_) return;
    const Shape stated = unpacked_shape_->integers(0, unpacked_shape_->count());
    std::erase_if(candidates, [&](const QuantizedMatrix& m) {
      const int64_t spare = m.codes.dtype == "I32" ? 32 / m.scheme.bits - 1 : 0;
      return stated[stated.size() - 2] != m.outputs || stated.back() > m.inputs ||
             stated.back() < m.inputs - spare;
    });
    if (candidates.empty()) {
      fail("{} is {}, which its packed weights do not have", unpacked_shape_->region.description(),
           shape_text(stated));
    }
    for (QuantizedMatrix& m : candidates) m.inputs = stated.back();
  }

  void choose(std::span<const Scheme> schemes, bool by_columns) {
    std::vector<QuantizedMatrix> candidates;
    for (const Scheme& scheme : schemes) {
      if (auto m = under(scheme, by_columns)) candidates.push_back(std::move(*m));
    }
    if (candidates.empty()) {
      fail("{} is stored as {:.20}, which the model's quantization config does not explain",
           m_.codes.region.description(), m_.codes.dtype);
    }
    apply_unpacked_shape(candidates);
    const Shape expected = scale_shape(candidates[0]);
    std::erase_if(candidates,
                  [&](const QuantizedMatrix& m) { return !has_scale_shape(m.scales, m); });
    if (candidates.empty()) refuse_shape(m_.scales, expected);
    // GPTQ's zeros show its bits.
    std::ranges::stable_partition(candidates, [](const auto& m) { return has_zero_shape(m); });
    const auto layout = [](const QuantizedMatrix& m) {
      return std::tuple(m.encoding().format, std::min<int64_t>(m.scheme.rows, m.outputs),
                        std::min<int64_t>(m.scheme.cols, m.inputs));
    };
    m_ = candidates[0];
    for (const QuantizedMatrix& other : candidates) {
      if (!has_zero_shape(other)) continue;
      if (layout(other) != layout(m_) && has_contents_) {
        fail("{} could have either of two schemes in the quantization config",
             m_.codes.region.description());
      }
      m_.scheme.has_zeros &= other.scheme.has_zeros;
      m_.scheme.is_reordered &= other.scheme.is_reordered;
      m_.scheme.fp8_inputs &= other.scheme.fp8_inputs;
    }
    if (m_.inputs > kMaxConfigSize) fail("{} has too many inputs", m_.codes.region.description());
  }

  void check_types() {
    const Scheme& scheme = m_.scheme;
    if (scheme.kind == Nvfp4 || scheme.kind == Mxfp4) {
      if (m_.inputs % scheme.cols != 0) {
        fail("{} has {} inputs, which are not whole groups of {}", m_.codes.region.description(),
             m_.inputs, scheme.cols);
      }
    }
    if (scheme.kind == Nvfp4) {
      require_type(m_.scales, {"F8_E4M3"});
      m_.divides_by_global_scale = m_.codes.region.name != name_;
      m_.global_scale =
          require(name_ + (m_.divides_by_global_scale ? "_global_scale" : "_scale_2"));
      require_type(*m_.global_scale, {"F32", "BF16", "F16"});
      if (m_.global_scale->count() != m_.stack) refuse_shape(*m_.global_scale, {m_.stack});
    } else if (scheme.kind == Mxfp4) {
      require_type(m_.scales, {"U8", "F8_E8M0"});
    } else if (scheme.kind == Fp8) {
      require_type(m_.scales, {"F32", "BF16", "F16", "U8", "F8_E8M0"});
    } else {
      require_type(m_.scales, {"F16", "BF16", "F32"});
    }
    if (group_indices_) {
      if (!has_integers()) refuse_tensor(*group_indices_);
      require_type(*group_indices_, {"I32", "I64"});
      require_shape(*group_indices_, {m_.inputs});
    } else if (scheme.is_reordered && scheme.cols < m_.inputs) {
      refuse_missing(is_by_columns(scheme) ? module() + "g_idx" : name_ + "_g_idx");
    }
  }

  bool has_integers() const { return m_.scheme.kind == Integers || is_by_columns(m_.scheme); }

  static Shape packed_zero_shape(const QuantizedMatrix& m) {
    const int64_t groups = ceil_div<int64_t>(m.inputs, m.scheme.cols);
    const int64_t words = ceil_div(m.outputs * m.scheme.bits, 32);
    return is_by_columns(m.scheme) ? Shape{groups, words} : Shape{words, groups};
  }

  static bool has_zero_shape(const QuantizedMatrix& m) {
    if (!m.zeros) return true;
    if (m.zeros->dtype != "I32") return has_scale_shape(*m.zeros, m);
    return m.zeros->shape == packed_zero_shape(m) && m.stack == 1;
  }

  void check_zeros() {
    if (!has_integers()) m_.zeros.reset();  // some writers keep zeros that are all 0
    if (!m_.zeros) {
      if (m_.scheme.has_zeros) refuse_missing(name_ + "_zero_point");
      return;
    }
    if (m_.codes.dtype == "I8") require_type(*m_.zeros, {"I8"});
    if (is_by_columns(m_.scheme)) require_type(*m_.zeros, {"I32"});
    require_type(*m_.zeros, {"I32", "I8"});
    if (has_zero_shape(m_)) return;
    refuse_shape(*m_.zeros, m_.zeros->dtype == "I32" ? packed_zero_shape(m_) : scale_shape(m_));
  }

  // Such as the scales by which some quantizers smooth a matrix's inputs.
  void refuse_the_rest() const {
    const std::string prefix = module();
    for (auto entry = stored_.lower_bound(prefix);
         entry != stored_.end() && entry->first.starts_with(prefix); ++entry) {
      if (entry->first != prefix + "bias") refuse_tensor(entry->second);
    }
  }

  StoredTensors& stored_;
  bool has_contents_;
  std::string name_;
  QuantizedMatrix m_;
  std::optional<StoredTensor> group_indices_, unpacked_shape_;
};

bool holds_codes(std::string_view name, const StoredTensor& tensor) {
  if (name.ends_with(".qweight") || name.ends_with("_packed")) return true;
  return !tensor.float_format() && (name.ends_with(".weight") || name.ends_with("_proj"));
}

// The method `mxfp4` has NAME_blocks, [..., groups, 16], and NAME_scales.
void take_mxfp4_pairs(StoredTensors& stored, Tensors& weights) {
  constexpr std::string_view kBlocks = "_blocks";
  std::vector<std::string> taken;
  for (const auto& [name, blocks] : stored) {
    if (!name.ends_with(kBlocks) || blocks.float_format()) continue;
    const std::string stem = name.substr(0, name.size() - kBlocks.size());
    const auto scales = stored.find(stem + "_scales");
    if (scales == stored.end()) continue;
    const FileRegion& groups = scales->second.region;
    if (blocks.dtype != "U8" || scales->second.dtype != "U8" || blocks.region.cols != 16 ||
        blocks.region.rows != groups.bytes) {
      fail("{} and its scales are not MXFP4 of one shape", blocks.region.description());
    }
    weights[stem] = read_by_rows({.scheme = {Scheme::Kind::Mxfp4, 4, 1, 32},
                                  .outputs = groups.rows,
                                  .inputs = groups.cols * 32,
                                  .codes = blocks,
                                  .scales = scales->second});
    taken.insert(taken.end(), {name, scales->first});
  }
  for (const std::string& name : taken) stored.erase(name);
}

}  // namespace

Tensors take_quantized(StoredTensors& stored, std::span<const Scheme> schemes, Contents contents) {
  Tensors weights;
  take_mxfp4_pairs(stored, weights);
  if (schemes.empty()) return weights;
  std::erase_if(stored, [](const auto& entry) { return serves_activations(entry.first); });
  std::vector<std::string> names;
  for (const auto& [name, tensor] : stored) {
    if (holds_codes(name, tensor)) {
      names.push_back(name);
    } else if (stored.contains(name + "_scale") || stored.contains(name + "_scale_inv")) {
      fail("{} has a scale, but is stored as {:.20}", tensor.region.description(), tensor.dtype);
    }
  }
  const auto held = make_held_matrices();
  std::vector<std::string> widened;
  for (const std::string& name : names) {
    if (!stored.contains(name)) continue;
    MatrixFinder finder(stored, contents, name);
    const QuantizedMatrix matrix = finder.find(schemes);
    Weight weight =
        is_by_columns(matrix.scheme) ? read_by_columns(matrix, held) : read_by_rows(matrix);
    if (auto order = finder.order(); !order.empty()) weight = sort_cols(weight, std::move(order));
    if (weight.cols != matrix.inputs || !weight.encoding().is_valid()) {
      weight = slice_cols(map_values(weight, std::identity{}), 0, matrix.inputs);
      widened.push_back(matrix.codes.region.description());
    }
    weights[finder.name()] = std::move(weight);
  }
  // AWQ divides the output of some activations by scales of their own.
  for (const auto& [name, tensor] : stored) {
    if (name.ends_with(".scales")) refuse_tensor(tensor);
  }
  if (!widened.empty() && contents == Contents::Present) {
    log_info(
        str("{} and {} more have widths or groups that no kernel takes, so they are held as f32",
            widened[0], widened.size() - 1));
  }
  return weights;
}

}  // namespace lanner
