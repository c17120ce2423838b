#include "hub/file_choice.h"

#include <algorithm>
#include <tuple>

#include "base/ascii.h"
#include "base/error.h"
#include "base/option_name.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/safetensors.h"

namespace lanner {
namespace {

constexpr std::string_view kDefaultTag = "Q4_K_M";
constexpr size_t kMaxListed = 30;

// One name for each model: no projectors, importance matrices or later parts.
std::vector<std::string> gguf_models(const FileNames& files) {
  std::vector<std::string> models;
  for (const std::string& name : files) {
    const std::string lower = lower_case(name);
    if (lower.ends_with(".gguf") && lower.find("mmproj") == lower.npos &&
        !lower.ends_with("imatrix.gguf") && gguf_parts(name).front() == name) {
      models.push_back(name);
    }
  }
  return models;
}

// Small models that draft tokens for another are published beside it, in the same formats.
constexpr std::string_view kDrafterWords[] = {"mtp", "eagle3", "dflash", "dspark"};

std::string with_dashes(std::string name) {
  std::ranges::replace_if(name, [](char c) { return c == '_' || c == '.'; }, '-');
  return name;
}

// The word begins the file's name, or is that of its folder.
bool is_drafter(std::string_view name) {
  const std::string path = '/' + with_dashes(lower_case(name));
  return std::ranges::any_of(kDrafterWords, [&](std::string_view word) {
    return path.substr(path.rfind('/')).starts_with(str("/{}-", word)) ||
           path.find(str("/{}/", word)) != path.npos;
  });
}

// As a whole word: Q4_K is not in Q4_K_M, nor F16 in BF16.
bool has_tag(std::string_view name, std::string_view tag) {
  const std::string text = "/" + lower_case(name) + "/", word = lower_case(tag);
  const auto is_one_of = [](char c, std::string_view set) { return set.find(c) != set.npos; };
  for (size_t at = text.find(word, 1); at != text.npos; at = text.find(word, at + 1)) {
    if (is_one_of(text[at - 1], "/-._") && is_one_of(text[at + word.size()], "/-.")) return true;
  }
  return false;
}

// The lowest wins: a plain file over its variants, and over one that may be a drafter. Elsewhere
// than at the start, "MTP" is also how a whole model says that it has a draft head.
std::pair<bool, size_t> rank_among_matches(const std::string& name) {
  const auto is_in_name = [&](std::string_view word) { return has_tag(with_dashes(name), word); };
  return {std::ranges::any_of(kDrafterWords, is_in_name), name.size()};
}

std::string listed(const std::vector<std::string>& names) {
  std::string list;
  for (size_t i = 0; i < std::min(names.size(), kMaxListed); ++i) {
    list += str("{}{}", i > 0 ? ", " : "", names[i]);
  }
  return list;
}

}  // namespace

bool has_only_gguf(const FileNames& files) {
  return !files.contains(kSafetensorsIndex) && unindexed_safetensors(files).empty() &&
         !gguf_models(files).empty();
}

std::vector<std::string> choose_gguf(const FileNames& files, std::string_view tag,
                                     std::string_view repository) {
  const std::vector<std::string> all = gguf_models(files);
  if (all.empty()) {
    fail("{} has no GGUF files; leave out \":{}\", and use {} for a smaller format", repository,
         tag, option_name("quantize"));
  }
  std::vector<std::string> models = all;
  if (!is_drafter(tag)) std::erase_if(models, is_drafter);
  if (models.empty()) {
    fail("{} has only drafters; to have one, put its name after a colon: {}", repository,
         listed(all));
  }
  if (tag.empty() && models.size() == 1) return gguf_parts(models[0]);
  if (tag.empty()) tag = kDefaultTag;

  std::vector<std::string> matches = models;
  std::erase_if(matches, [&](const std::string& name) { return !has_tag(name, tag); });
  if (matches.empty()) {
    fail("{} has no {} file; put the format of one of these after a colon: {}", repository, tag,
         listed(models));
  }
  return gguf_parts(std::ranges::min(matches, {}, rank_among_matches));
}

std::vector<std::string> gguf_tags(const FileNames& files) {
  std::vector<std::string> models = gguf_models(files), tags;
  std::erase_if(models, is_drafter);
  for (const std::string& name : models) {
    const size_t end =
        gguf_parts(name).size() > 1 ? name.rfind('-', name.rfind("-of-") - 1) : name.rfind('.');
    // It grows from the end by a word at a time.
    for (size_t start = end; start-- > 0;) {
      if (start > 0 && name.find_first_of("/-.", start - 1) != start - 1) continue;
      const std::string tag = name.substr(start, end - start);
      if (is_drafter(tag) || !has_tag(name, tag) || choose_gguf(files, tag, "")[0] != name)
        continue;
      tags.push_back(tag);
      break;
    }
  }
  return tags;
}

std::optional<std::string> choose_mmproj(const FileNames& files, std::string_view model) {
  const auto folder_of = [](std::string_view name) { return name.substr(0, name.rfind('/') + 1); };
  std::vector<std::string> towers;
  for (const std::string& name : files) {
    const std::string lower = lower_case(name);
    if (lower.ends_with(".gguf") && lower.find("mmproj") != lower.npos &&
        (folder_of(name).empty() || folder_of(name) == folder_of(model))) {
      towers.push_back(name);
    }
  }
  if (towers.empty()) return std::nullopt;
  return std::ranges::min(towers, {}, [&](const std::string& name) {
    return std::tuple(folder_of(name) != folder_of(model), !has_tag(name, "f16"),
                      !has_tag(name, "bf16"), !has_tag(name, "q8_0"));
  });
}

std::string tokenizer_file(const FileNames& files) {
  for (const char* name : {"tokenizer.json", "tekken.json", "tiktoken.model"}) {
    if (files.contains(name)) return name;
  }
  return {};
}

std::vector<std::string> text_files(const FileNames& files) {
  std::vector<std::string> names = {"config.json",
                                    "generation_config.json",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "chat_template.jinja",
                                    "chat_template.json",
                                    "modules.json",
                                    "sentence_bert_config.json",
                                    "config_sentence_transformers.json"};
  for (const std::string& name : files) {
    if (name.starts_with("additional_chat_templates/") || name.ends_with("Pooling/config.json") ||
        name.ends_with("Dense/config.json") || name.ends_with("LogitScore/config.json")) {
      names.push_back(name);
    }
  }
  names.push_back(tokenizer_file(files));
  std::erase_if(names, [&](const std::string& name) { return !files.contains(name); });
  return names;
}

std::vector<std::string> unindexed_safetensors(const FileNames& files) {
  if (files.contains(kSafetensorsFile)) return {std::string(kSafetensorsFile)};
  std::vector<std::string> names;
  for (const std::string& name : files) {
    if (name.ends_with(".safetensors") && name.find('/') == name.npos) names.push_back(name);
  }
  return names;
}

}  // namespace lanner
