// The routes of Ollama's that list, describe, load and unload models.

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/json.h"
#include "engine/load/devices.h"
#include "program/noise.h"
#include "server/ollama/ollama.h"
#include "server/routes/fill_in.h"
#include "server/routes/queries.h"

namespace lanner {
namespace {

// Clients choose their features by it, so it is the release of Ollama's whose API this follows.
constexpr const char* kOllamaVersion = "0.12.11";
// Ollama gives a model that never expires a date centuries away.
constexpr int64_t kForeverSeconds = int64_t{200} * 365 * 24 * 3600;

// As Go writes them, such as "5m" or "1h30m".
std::optional<double> parse_duration(std::string_view text) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}, {"", 1}};
  const bool is_negative = text.starts_with('-');
  text.remove_prefix(is_negative);
  double seconds = 0;
  do {
    double amount = 0;
    const auto [end, error] =
        std::from_chars(text.data(), text.data() + text.size(), amount, std::chars_format::fixed);
    if (error != std::errc() || !std::isfinite(amount) || amount < 0) return std::nullopt;
    text.remove_prefix(end - text.data());
    const auto* unit =
        std::ranges::find_if(kUnits, [&](const auto& one) { return text.starts_with(one.first); });
    text.remove_prefix(unit->first.size());
    seconds += amount * unit->second;
  } while (!text.empty());
  return is_negative ? -seconds : seconds;
}

std::string parameter_size(int64_t parameters) {
  const auto count = static_cast<double>(parameters);
  return count >= 1e9   ? str("{:.1f}B", count / 1e9)
         : count >= 1e6 ? str("{:.0f}M", count / 1e6)
                        : str("{:.0f}K", count / 1e3);
}

Json details_of(const ModelCard& card) {
  const ModelSummary& summary = card.summary;
  std::string format = card.options.quantize.empty() ? summary.format : card.options.quantize;
  for (char& c : format) c = static_cast<char>(std::toupper(c));
  return {{"parent_model", card.adapter.empty() ? "" : card.name},
          {"format", summary.is_gguf ? "gguf" : "safetensors"},
          {"family", summary.family},
          {"families", Json::array({summary.family})},
          {"parameter_size", parameter_size(summary.parameters)},
          {"quantization_level", format}};
}

// Clients tell models apart by it. Hashing the weights would take too long.
std::string digest_of(const ModelCard& card) {
  uint64_t state =
      std::hash<std::string>()(str("{} {} {} {}", card.shown_name(), card.options.model,
                                   card.summary.file_bytes, card.summary.modified_at));
  std::string digest;
  for (int part = 0; part < 4; ++part) digest += str("{:016x}", state = mix_bits(state));
  return digest;
}

Json listing_of(const ModelCard& card) {
  return {{"name", card.shown_name()},
          {"model", card.shown_name()},
          {"modified_at", iso_time(card.summary.modified_at)},
          {"size", card.summary.file_bytes},
          {"digest", digest_of(card)},
          {"details", details_of(card)}};
}

// Older clients call the model its `name`.
ModelCard named_card(const Lookup& lookup) {
  const RequestField name = lookup.body[lookup.body["model"] ? "model" : "name"];
  return lookup.server.catalog.find(name.string_or_empty(), std::nullopt);
}

bool has_tower(const EngineOptions& options) {
  if (!options.vision) return false;
  const BuildOptions build{.image_tokens = options.image_tokens, .mmproj = options.mmproj};
  return build_model(ModelFiles(options.model), build).tower != nullptr;
}

Json capabilities_of(const ModelCard& card, const ModelText& text) {
  if (card.summary.task == Task::Embed) return Json::array({"embedding"});
  if (card.summary.task == Task::Rerank) return Json::array({"reranking"});
  Json capabilities = Json::array({"completion"});
  // A template that has no place for tools is given them in its system message.
  if (!text.chat_template.source().empty() && text.reply_format.reads_calls())
    capabilities.push_back("tools");
  if (can_fill_in(text.tokenizer)) capabilities.push_back("insert");
  if (text.reply_format.has_reasoning()) capabilities.push_back("thinking");
  if (has_tower(card.options)) capabilities.push_back("vision");
  return capabilities;
}

}  // namespace

std::string list_ollama_models(const Lookup& lookup) {
  Json models = Json::array();
  for (const ModelCard& card : lookup.server.catalog.cards()) models.push_back(listing_of(card));
  return dump_json({{"models", models}});
}

std::string list_loaded_models(const Lookup& lookup) {
  Json models = Json::array();
  for (ModelStatus& status : lookup.server.pool.statuses()) {
    if (!status.is_loaded) continue;
    status.card.adapter.clear();  // of the request that loaded it
    const int64_t bytes = bytes_of_plan(status.memory);
    const auto& host = status.memory.host;
    const int64_t host_bytes = host ? host->footprint.weight_bytes + host->kv_bytes : 0;
    const auto left = static_cast<int64_t>(status.seconds_left.value_or(kForeverSeconds));
    Json model = listing_of(status.card);
    model.update({{"size", bytes + host_bytes},
                  {"size_vram", is_gpu(status.device) || host ? bytes : 0},
                  {"expires_at", iso_time(unix_time() + left)},
                  {"context_length", status.memory.limits.context},
                  {"device", status.device.name},
                  {"requests", status.requests},
                  {"idle_seconds", static_cast<int64_t>(status.idle_seconds)}});
    models.push_back(std::move(model));
  }
  return dump_json({{"models", models}});
}

std::string show_ollama_model(const Lookup& lookup) {
  const ModelCard card = named_card(lookup);
  const ModelText text(ModelFiles(card.options.model), card.options.chat_template_file);
  const std::string& family = card.summary.family;
  Json facts = {{"general.architecture", family},
                {"general.basename", card.name},
                {"general.parameter_count", card.summary.parameters},
                {family + ".context_length", lookup.server.pool.context_of(card)}};
  if (card.summary.task == Task::Embed) {
    facts[family + ".embedding_length"] = card.summary.output_width;
  }
  return dump_json({{"modified_at", iso_time(card.summary.modified_at)},
                    {"template", text.chat_template.source()},
                    {"modelfile", ""},
                    {"parameters", ""},
                    {"details", details_of(card)},
                    {"model_info", facts},
                    {"capabilities", capabilities_of(card, text)}});
}

// Many programs pull a model before they use it. This succeeds if it is here, and downloads
// nothing.
std::string pull_ollama_model(const Lookup& lookup) {
  named_card(lookup);
  return "{\"status\":\"success\"}\n";
}

std::string ollama_version(const Lookup&) {
  return dump_json({{"version", kOllamaVersion}, {"lanner", kServerVersion}});
}

bool only_loads(const RequestField& body) {
  return body["messages"].json().empty() && body["images"].json().empty() &&
         body["prompt"].string_or_empty().empty() && body["suffix"].string_or_empty().empty();
}

std::string load_or_unload(const Lookup& lookup) {
  const ModelCard card = lookup.server.card_for(lookup.body, Task::Generate);
  const std::optional<double> seconds = read_keep_alive(lookup.body);
  if (seconds == 0) {
    lookup.server.pool.unload_when_idle(card.name);
  } else {
    lookup.server.pool.acquire(card, lookup.keep_waiting, seconds);
  }
  return dump_json({{"model", card.shown_name()},
                    {"created_at", iso_time(unix_time())},
                    {"response", ""},
                    {"message", {{"role", "assistant"}, {"content", ""}}},
                    {"done", true},
                    {"done_reason", seconds == 0 ? "unload" : "load"}}) +
         '\n';
}

std::optional<double> read_keep_alive(const RequestField& body) {
  const RequestField field = body["keep_alive"];
  if (!field.is_string()) return field.number();
  const std::optional<double> seconds = parse_duration(field.string());
  if (!seconds) field.reject("must be a number of seconds, or a duration such as 5m or 1h30m");
  return seconds;
}

}  // namespace lanner
