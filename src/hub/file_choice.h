#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

// Which of a repository's files a model needs.

namespace lanner {

using FileNames = std::set<std::string, std::less<>>;

// Whether, with no tag, the repository is to be read as GGUF.
bool has_only_gguf(const FileNames& files);

// The parts of the GGUF that `tag` names, in any case. No tag means Q4_K_M, or the only one there
// is. A drafter, such as mtp-NAME.gguf, is chosen only by a tag that begins as its name does.
// Throws, listing the choices, if none fits.
std::vector<std::string> choose_gguf(const FileNames& files, std::string_view tag,
                                     std::string_view repository);

// For each GGUF that is no drafter, the shortest tag with which choose_gguf gives it.
std::vector<std::string> gguf_tags(const FileNames& files);

// The vision tower that goes with the GGUF `model`, if the repository has one in its folder or at
// the top. Of several, it is the one in 16 bits.
std::optional<std::string> choose_mmproj(const FileNames& files, std::string_view model);

// The configs, the templates and the tokenizer, which is last.
std::vector<std::string> text_files(const FileNames& files);
// Empty if lanner reads none of its tokenizers.
std::string tokenizer_file(const FileNames& files);

// Those at the top of the repository, for one with no index of shards.
std::vector<std::string> unindexed_safetensors(const FileNames& files);

}  // namespace lanner
