#include "api/options.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>

#include "base/ascii.h"
#include "base/json.h"
#include "engine/load/tensor_parallel.h"
#include "models/quantize/quantize.h"

namespace lanner {
namespace {

constexpr double kMaxSizeBytes = int64_t{1} << 50;

template <class T>
std::optional<T> parse_whole(std::string_view word) {
  T value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return value;
}

// "512M", "1.5GiB", "2 GB" or "4096", where every unit is a power of 1024. Anything else gives 0.
double parse_size(const std::string& text) {
  double bytes = 0;
  const char* const end = text.data() + text.size();
  const char* const suffix = std::from_chars(text.data(), end, bytes, std::chars_format::fixed).ptr;
  std::string unit = lower_case({suffix, end});
  std::erase(unit, ' ');
  if (const size_t power = std::string_view("kmgt").find(unit[0]); power != std::string::npos) {
    bytes = std::ldexp(bytes, 10 * static_cast<int>(power + 1));
    unit.erase(0, unit[1] == 'i' ? 2 : 1);
  }
  return unit.empty() || unit == "b" ? bytes : 0;
}

OptionValue device_name(std::string& target) {
  OptionValue value = text(target);
  value.suggestions = {"auto", "cpu", "cuda", "vulkan", "reference"};
  return value;
}

OptionValue cache_type(std::optional<KvType>& target) {
  return {FieldType::String, [&target](const RequestField& name) {
            target = KvType(std::ranges::find(kKvTypeNames, name.string()) - kKvTypeNames.begin());
          }};
}

// Each is PATH or NAME=PATH.
OptionValue adapter_list(std::vector<NamedAdapter>& target) {
  const auto read = [&target](const RequestField& given) {
    for (const RequestField& item : given.is_list() ? given.items() : std::vector{given}) {
      std::string word;
      text(word).read(item);
      const auto [name, source] = split_named(word);
      if (name.empty() || source.empty()) item.reject("must be PATH or NAME=PATH");
      target.push_back({name, source});
    }
  };
  return {.type = FieldType::Strings, .read = read, .repeats = true};
}

}  // namespace

std::pair<std::string, std::string> split_named(const std::string& word) {
  std::error_code ignored;
  const size_t equals = word.find('=');
  if (equals == word.npos || std::filesystem::exists(word, ignored)) return {word, word};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

std::vector<Option> option_table(EngineOptions& options) {
  return {
      {"device", "NAME", "auto, cpu, cuda[:N], vulkan[:N], or reference for plain float32",
       device_name(options.device)},
      {"threads", "N", "CPU threads; by default, the cores that this process may use",
       integer(options.threads, 1, kMaxThreads)},
      {"context", "N", "Tokens in a sequence; by default the model's own, cut to what fits",
       integer(options.context, 1, kMaxContext)},
      choice_option("quantize", "FORMAT", "Quantize the weights as they load", mix_names(),
                    text(options.quantize)),
      choice_option("kv_type", "TYPE", "How the KV cache is stored",
                    {kKvTypeNames.begin(), kKvTypeNames.end()}, cache_type(options.kv_type)),
      {"kv_memory", "SIZE", "Memory for the KV cache, such as 512M or 4G",
       byte_size(options.kv_memory_bytes)},
      {"kv_host_memory", "SIZE", "Host memory for prefixes that the KV cache has no room for",
       byte_size(options.kv_host_memory_bytes)},
      {"kv_disk", "DIR", "Keep prefixes in this folder, across unloads and restarts",
       text(options.kv_disk)},
      {"kv_disk_size", "SIZE", "The most to keep there; by default 32G, or half of the free space",
       byte_size(options.kv_disk_bytes)},
      {"gpu_memory", "SIZE", "The most to take of the GPU; the CPU keeps the rest of the model",
       byte_size(options.gpu_memory_bytes)},
      {"max_batch", "N", "Sequences that run at once", integer(options.max_batch, 1, kMaxBatch)},
      {"prefill_chunk", "N", "Tokens in one step",
       integer(options.prefill_chunk, 1, kMaxPrefillChunk)},
      {"no_prefix_cache", "", "Reuse nothing of earlier prompts",
       flag(options.prefix_cache, false)},
      {"chat_template", "FILE", "A Jinja template to use in place of the model's",
       text(options.chat_template_file)},
      {"deterministic", "", "On a GPU, the same bits however a request is batched",
       flag(options.deterministic)},
      {"draft", "MODEL", "Speculate with auto, none, ngram, mtp, a draft head or a small model",
       text(options.draft)},
      {"draft_tokens", "N", "The most tokens in a draft (15, or 7 with a small or recurrent model)",
       integer(options.draft_tokens, 1, kMaxDraftTokens)},
      {"lora", "[NAME=]PATH", "A LoRA adapter: a PEFT folder, its Hugging Face id, or a GGUF",
       adapter_list(options.adapters)},
      {"mmproj", "FILE", "A GGUF's vision tower; by default, the one beside it",
       text(options.mmproj)},
      {"no_vision", "", "Leave the vision tower out", flag(options.vision, false)},
      {"image_tokens", "N", "Scale a larger image down to about this many tokens",
       integer(options.image_tokens, 1, kMaxImageTokens)},
      {"tensor_parallel", "N", "Split the model among N processes, each with a GPU or some cores",
       integer(options.tensor_parallel, 1, kMaxRanks)},
  };
}

Json as_number(const std::string& word) {
  if (const auto whole = parse_whole<uint64_t>(word)) return *whole;
  if (const auto negative = parse_whole<int64_t>(word)) return *negative;
  if (const auto real = parse_whole<double>(word); real && std::isfinite(*real)) return *real;
  return word;
}

OptionValue flag(bool& target, bool value) {
  return {FieldType::Flag, [&target, value](const RequestField& given) {
            if (given.flag(false)) target = value;
          }};
}

OptionValue integer(int& target, int min, int max) {
  const auto read = [&target, min, max](const RequestField& value) {
    const Json number = value.is_string() ? as_number(value.string()) : value.json();
    target = *RequestField(number, value.name()).integer(min, max);
  };
  return {FieldType::Integer, read, target >= min ? std::to_string(target) : ""};
}

OptionValue byte_size(int64_t& target) {
  const auto read = [&target](const RequestField& value) {
    target = 0;
    if (value.is_string() && lower_case(value.string()) == "auto") return;
    const double bytes = value.is_string()          ? parse_size(value.string())
                         : value.json().is_number() ? value.json().get<double>()
                                                    : 0;
    if (!(bytes >= 1 && bytes <= kMaxSizeBytes))
      value.reject("must be a size such as 512M or 4GiB");
    target = static_cast<int64_t>(bytes);
  };
  return {FieldType::String, read, "auto"};
}

OptionValue text(std::string& target) {
  const auto read = [&target](const RequestField& value) {
    target = value.string();
    if (target.empty()) value.reject("is empty");
    if (target.find('\0') != target.npos) value.reject("has a zero byte");
  };
  return {FieldType::String, read, target};
}

Option choice_option(std::string name, std::string placeholder, const std::string& help,
                     const std::vector<std::string>& choices, OptionValue value) {
  std::string listed;
  for (const std::string& choice : choices) listed += (listed.empty() ? "" : ", ") + choice;
  value.suggestions = choices;
  value.read = [choices, listed, read = value.read](const RequestField& given) {
    const Json choice = lower_case(given.string());
    if (std::ranges::count(choices, choice.get<std::string>()) == 0) {
      given.reject(str("must be one of {}; not '{:.40}'", listed, given.string()));
    }
    read(RequestField(choice, given.name()));
  };
  return {std::move(name), std::move(placeholder), help + ": " + listed, std::move(value)};
}

}  // namespace lanner
