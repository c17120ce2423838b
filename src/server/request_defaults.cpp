#include "server/request_defaults.h"

#include "api/request/fields.h"
#include "base/json.h"

namespace lanner {
namespace {

bool says_how_to_reason(const RequestField& body) {
  const RequestField variables = body["chat_template_kwargs"];
  return request_field("reasoning_effort").find_in(body) || body["thinking"]["type"] ||
         body["reasoning"]["enabled"] || body["enable_thinking"] || body["think"] ||
         variables["enable_thinking"] || variables["thinking"] || variables["reasoning_effort"];
}

}  // namespace

void ServerDefaults::fill_in(Json& body, ErrorShape dialect) const {
  if (!fields || !body.is_object()) return;
  for (const auto& [name, value] : fields->items()) {
    if (name == "reasoning_effort") {
      if (!says_how_to_reason(RequestField(body))) body[name] = value;
      continue;
    }
    Json& home = dialect == ErrorShape::Ollama ? body["options"] : body;
    if (home.is_null()) home = Json::object();
    if (home.is_object() && !request_field(name).find_in(RequestField(home))) home[name] = value;
  }
}

}  // namespace lanner
