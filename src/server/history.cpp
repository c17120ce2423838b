#include "server/history.h"

#include <algorithm>

#include "base/json.h"
#include "engine/run/prompt_length.h"

namespace lanner {

void drop_oldest_turns(Json& chat, const ServedModel& model) {
  const auto fits = [&](int room) {
    if (has_images(chat)) {
      return std::ssize(encode_with_images(chat, model.text, model.image_sources())) + room <=
             model.context;
    }
    const MarkedText prompt = model.text.chat_template.render(chat).text;
    const TextStart start = encode_start(model.text.tokenizer, prompt.text, model.context,
                                         {.from_request = prompt.from_request});
    return std::ssize(start.tokens) + room <= model.context;
  };
  if (fits(1)) return;
  const Json::array_t all = chat["messages"].get<Json::array_t>();
  std::vector<size_t> turns;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i]["role"] == "user") turns.push_back(i);
  }
  if (turns.empty()) return;
  const size_t question = turns.back();
  for (size_t i = question + 1; i < all.size(); ++i) {
    if (all[i]["role"] == "assistant") turns.push_back(i);
  }
  const auto keep_from = [&](size_t first) {
    Json& kept = chat["messages"] = Json::array();
    for (size_t i = 0; i < all.size(); ++i) {
      const bool instructs = i < turns[0] && all[i]["role"] == "system";
      if (i >= first || i == question || instructs) kept.push_back(all[i]);
    }
  };
  keep_from(*std::partition_point(turns.begin(), turns.end() - 1, [&](size_t first) {
    keep_from(first);
    return !fits(model.context / 4);
  }));
}

}  // namespace lanner
