#include "server/models/catalog.h"

#include <algorithm>

#include "base/log.h"
#include "base/option_name.h"
#include "engine/load/model_plan.h"
#include "hub/hub.h"
#include "models/files/adapter_file.h"
#include "server/api_error.h"

namespace lanner {
namespace {

// A request for a known model may use a listing of the cache that is so old.
constexpr std::chrono::milliseconds kListingLifetime{1000};
constexpr size_t kMaxNamesInError = 100;
constexpr size_t kMaxModelNameBytes = 4096;

bool matches_pattern(std::string_view pattern, std::string_view name) {
  size_t star = pattern.find('*');
  if (star == pattern.npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  name.remove_prefix(star);
  pattern.remove_prefix(star + 1);
  while ((star = pattern.find('*')) != pattern.npos) {
    const size_t found = name.find(pattern.substr(0, star));
    if (found == name.npos) return false;
    name.remove_prefix(found + star);
    pattern.remove_prefix(star + 1);
  }
  return name.ends_with(pattern);
}

// Options that are given for all models apply to each as far as they can.
ModelCard card_of(std::string name, std::string path, EngineOptions options,
                  const ModelSummary& summary) {
  options.model = std::move(path);
  options.workload = Workload::Shared;
  options.context = std::min(options.context, summary.context_length);
  options.gpu_memory_bytes = 0;  // it limits their sum
  if (summary.task != Task::Generate) {
    const EngineOptions defaults;
    options.draft = defaults.draft;
    options.draft_tokens = defaults.draft_tokens;
    options.chat_template_file.clear();
  }
  return {std::move(name), std::move(options), summary};
}

bool has_adapter(const EngineOptions& options, std::string_view name) {
  return std::ranges::count(options.adapters, name, &NamedAdapter::name) > 0;
}

// Throws unless the model can take all of its adapters. Reads no matrix.
void check_adapters(const std::string& path, const EngineOptions& options) {
  check_options(options);
  if (!options.adapters.empty()) read_model(ModelFiles(path), options, /*with_adapters=*/true);
}

}  // namespace

ModelCatalog::ModelCatalog(std::vector<NamedModel> models, std::vector<ModelAlias> aliases,
                           EngineOptions options)
    : aliases_(std::move(aliases)), options_(std::move(options)) {
  for (NamedModel& model : models) {
    check_options(model.options);
    const std::string path = locate_model(model.options.model).string();
    model.options = with_adapters_located(std::move(model.options));
    check_adapters(path, model.options);
    Listed& listed = listed_.emplace_back(std::move(model), path);
    try {
      listed.summary = summarize_model(path);
    } catch (const Error& error) {
      log_warning(str("requests for {} will fail: {}", listed.given.name, error.what()));
    }
  }
  const EngineOptions located = with_adapters_located(options_);
  for (const NamedAdapter& adapter : located.adapters) assign(adapter);
  if (listed_.empty()) {
    scanner_.emplace();
    scan_cache({});
  }
  for (const auto& [pattern, name] : aliases_) {
    const auto is_it = [&wanted = name](const Listed& listed) {
      return listed.given.name == wanted || listed.given.options.model == wanted ||
             has_adapter(listed.given.options, wanted);
    };
    if (std::ranges::any_of(listed_, is_it) || find_among(cached_, name)) continue;
    fail("{}={} names no model; {}", option_setting("alias", pattern), name, list_of_names());
  }
}

// Of the models that it fits, it goes to the one that it names, or else to the first.
void ModelCatalog::assign(const NamedAdapter& adapter) {
  const std::string base = read_adapter(adapter.source).base_model;
  std::vector<Listed*> fitting;
  std::string reasons;
  for (Listed& listed : listed_) {
    EngineOptions trial = listed.given.options;
    trial.adapters = {adapter};
    try {
      check_adapters(listed.path, trial);
      fitting.push_back(&listed);
    } catch (const Error& error) {
      reasons += str("\n  {}", error.what());
    }
  }
  if (fitting.empty()) fail("the adapter {} fits none of the models:{}", adapter.name, reasons);
  const auto named =
      std::ranges::find(fitting, base, [](Listed* listed) { return listed->given.options.model; });
  NamedModel& model = (named == fitting.end() ? fitting.front() : *named)->given;
  if (named == fitting.end() && fitting.size() > 1) {
    log_warning(
        str("the adapter {} fits {} models, and goes to {}; a config file can give it to another",
            adapter.name, fitting.size(), model.name));
  }
  model.options.adapters.push_back(adapter);
  check_options(model.options);
}

void ModelCatalog::scan_cache(std::chrono::milliseconds unless_newer_than) {
  if (!scanner_ || std::chrono::steady_clock::now() < scanned_ + unless_newer_than) return;
  try {
    cached_ = scanner_->scan();
  } catch (const std::filesystem::filesystem_error& error) {  // as while a model is deleted
    log_warning(str("cannot list the cache: {}", error.what()));
  }
  scanned_ = std::chrono::steady_clock::now();
}

std::vector<ModelCard> ModelCatalog::readable_cards() const {
  std::vector<ModelCard> cards;
  for (const auto& [given, path, summary] : listed_) {
    if (summary) cards.push_back(card_of(given.name, path, given.options, *summary));
  }
  for (const auto& [id, path, summary] : cached_) {
    cards.push_back(card_of(id.spelling(), path.string(), options_, summary));
  }
  return cards;
}

std::vector<ModelCard> ModelCatalog::cards() {
  const std::lock_guard lock(mutex_);
  scan_cache({});
  std::vector<ModelCard> cards;
  for (ModelCard& card : sole_ ? std::vector{*sole_} : readable_cards()) {
    cards.push_back(card);
    for (const NamedAdapter& adapter : card.options.adapters) {
      cards.emplace_back(card).adapter = adapter.name;
    }
  }
  return cards;
}

std::optional<ModelCard> ModelCatalog::find_exactly(std::string_view name) {
  if (sole_) {
    std::optional<ModelCard> card;
    if (name == sole_->name) card = sole_;
    if (has_adapter(sole_->options, name)) card.emplace(*sole_).adapter = name;
    return card;
  }
  if (const CachedModel* model = find_among(cached_, name)) {
    return card_of(model->id.spelling(), model->path.string(), options_, model->summary);
  }
  auto found = std::ranges::find_if(listed_, [&](const Listed& one) {
    return one.given.name == name || has_adapter(one.given.options, name);
  });
  if (found == listed_.end()) {
    found = std::ranges::find(listed_, name, [](Listed& one) { return one.given.options.model; });
  }
  if (found == listed_.end()) return std::nullopt;
  try {
    if (!found->summary) found->summary = summarize_model(found->path);
  } catch (const Error& error) {
    throw ApiError(500, str("cannot load {}: {}", found->given.name, error.what()));
  }
  ModelCard card = card_of(found->given.name, found->path, found->given.options, *found->summary);
  if (has_adapter(card.options, name)) card.adapter = name;
  return card;
}

std::optional<ModelCard> ModelCatalog::find_by_any_name(std::string_view name) {
  constexpr std::string_view kOllamasDefaultTag = ":latest";
  if (name.size() > kMaxModelNameBytes) return std::nullopt;
  if (name.ends_with(kOllamasDefaultTag)) {
    if (auto card = find_exactly(name)) return card;
    name.remove_suffix(kOllamasDefaultTag.size());
  }
  if (auto card = find_exactly(name)) return card;
  for (const ModelAlias& alias : aliases_) {
    if (matches_pattern(alias.pattern, name)) return find_exactly(alias.name);
  }
  return std::nullopt;
}

std::string ModelCatalog::list_of_names() const {
  std::vector<std::string> names;
  for (const Listed& listed : listed_) {
    names.push_back(listed.given.name);
    for (const NamedAdapter& adapter : listed.given.options.adapters) names.push_back(adapter.name);
  }
  for (const CachedModel& model : cached_) names.push_back(model.id.spelling());
  std::string list = names.empty() ? "the cache has no model" : "the models are ";
  for (size_t i = 0; i < std::min(names.size(), kMaxNamesInError); ++i) {
    list += (i > 0 ? ", " : "") + names[i];
  }
  if (names.size() > kMaxNamesInError) list += " and others";
  return scanner_ ? list + "; `lanner pull MODEL` on the server adds one" : list;
}

ModelCard ModelCatalog::find(std::string_view name, std::optional<Task> task) {
  if (sole_) return find_by_any_name(name).value_or(*sole_);
  const std::lock_guard lock(mutex_);
  for (const auto lifetime : {kListingLifetime, std::chrono::milliseconds(0)}) {
    scan_cache(lifetime);
    if (!name.empty()) {
      if (auto card = find_by_any_name(name)) return *card;
      continue;
    }
    const std::vector<ModelCard> cards = readable_cards();
    const auto first = std::ranges::find(cards, task.value_or(Task::Generate),
                                         [](const ModelCard& card) { return card.summary.task; });
    if (first != cards.end()) return *first;
    if (!task && !cards.empty()) return cards.front();
  }
  const std::string problem = name.empty()
                                  ? str("no model can {}", task_name(task.value_or(Task::Generate)))
                                  : str("model '{:.200}' not found", name);
  const bool is_short = name.find(':') != name.npos || scanner_;
  throw ApiError(
      404, str("{}; {}{}", problem, list_of_names(), is_short ? advice_on_short_name(name) : ""),
      "model_not_found");
}

}  // namespace lanner
