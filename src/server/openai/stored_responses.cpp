#include "server/openai/stored_responses.h"

#include <algorithm>

#include "base/json.h"
#include "server/http/http.h"

namespace lanner {
namespace {

constexpr const char* kWhyNotStored =
    "it may have expired or been made with store: false, or the server may have restarted";

bool is_item_reference(const RequestField& item) {
  return item["type"] ? item["type"].string() == "item_reference" : item["id"] && !item["role"];
}

Json input_items(const RequestField& input) {
  if (input.is_list()) return input.json();
  return input ? Json::array({{{"role", "user"}, {"content", input.json()}}}) : Json::array();
}

Json output_items(const StoredResponse& stored) {
  return std::move(parse_json(stored.response, "a stored response")["output"]);
}

// `read_bytes` adds up what was read, since a short request could name a long item many times.
Json referred_item(const RequestField& id, const ServedModel& model, size_t& read_bytes) {
  if (const auto stored = model.responses.find(id.string(), model.api_key)) {
    read_bytes += stored->response.size();
    if (read_bytes > kMaxBodyBytes) id.reject("refers to more than a request may have");
    for (Json& item : output_items(*stored)) {
      if (item["id"] == id.json()) return std::move(item);
    }
  }
  throw ApiError(404, str("{} names no stored item; {}", id.name(), kWhyNotStored));
}

std::shared_ptr<const StoredResponse> response_at(const Lookup& lookup) {
  const std::string id(lookup.argument);
  auto stored = lookup.server.responses.find(id, lookup.api_key);
  if (stored && stored->id == id) return stored;
  throw ApiError(404, str("there is no response {:.100}; {}", id, kWhyNotStored));
}

}  // namespace

std::optional<Json> with_stored_items(const RequestField& body, const ServedModel& model) {
  const RequestField input = body["input"];
  const std::vector<RequestField> given =
      input.is_list() ? input.items() : std::vector<RequestField>{};
  const std::string previous = body["previous_response_id"].string_or_empty();
  if (previous.empty() && std::ranges::none_of(given, is_item_reference)) return std::nullopt;

  Json items = Json::array();
  if (!previous.empty()) {
    const auto stored = model.responses.find(previous, model.api_key);
    if (!stored || stored->id != previous) {
      throw ApiError(400, str("previous_response_id names no stored response; {}", kWhyNotStored),
                     "previous_response_not_found");
    }
    items = parse_json(stored->input, "a stored response");
    for (Json& item : output_items(*stored)) items.push_back(std::move(item));
  }
  if (input && !input.is_list()) items.push_back(std::move(input_items(input)[0]));
  size_t read_bytes = 0;
  for (const RequestField& item : given) {
    items.push_back(is_item_reference(item)
                        ? referred_item(item["id"].required(), model, read_bytes)
                        : item.json());
  }
  Json expanded = body.json();
  expanded["input"] = std::move(items);
  return expanded;
}

std::optional<StoredResponse> start_to_store(const RequestField& body, const ServedModel& model) {
  if (!body["store"].flag(true) || !model.responses.takes(0)) return std::nullopt;
  const RequestField input = body["input"];
  std::string items = input.is_list() ? dump_json(input.json()) : dump_json(input_items(input));
  if (!model.responses.takes(items.size())) return std::nullopt;
  return StoredResponse{.owner = model.api_key, .input = std::move(items)};
}

std::string get_response(const Lookup& lookup) { return response_at(lookup)->response; }

std::string delete_response(const Lookup& lookup) {
  const std::string id = response_at(lookup)->id;
  lookup.server.responses.erase(id);
  return dump_json({{"id", id}, {"object", "response"}, {"deleted", true}});
}

}  // namespace lanner
