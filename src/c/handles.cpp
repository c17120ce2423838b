// Errors, the log, parameters and results.

#include "c/handles.h"

#include <algorithm>
#include <cmath>

#include "api/request/content.h"
#include "api/request/fields.h"
#include "base/log.h"
#include "engine/run/prompt_length.h"

using namespace lanner;

namespace {

thread_local std::string last_error;

lanner_status remember(lanner_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

template <class Change>
void change(lanner_params* params, const char* name, const Change& apply) noexcept {
  if (!params || params->failure) return;
  try {
    apply(params->values[required(name, "a parameter's name")]);
  } catch (...) {
    params->failure = std::current_exception();
  }
}

void append(Json& list, const char* name, Json item) {
  if (!list.is_null() && !list.is_array()) fail<InvalidRequest>("{} is not a list", name);
  list.push_back(std::move(item));
}

}  // namespace

lanner_status lanner::current_status() noexcept {
  try {
    throw;
  } catch (const PromptTooLong& error) {
    return remember(LANNER_PROMPT_TOO_LONG, error.what());
  } catch (const InvalidRequest& error) {
    return remember(LANNER_INVALID_REQUEST, error.what());
  } catch (const Json::exception& error) {
    return remember(LANNER_INVALID_REQUEST, error.what());
  } catch (const Overloaded& error) {
    return remember(LANNER_OVERLOADED, error.what());
  } catch (const Cancelled& error) {
    return remember(LANNER_CANCELLED, error.what());
  } catch (const std::bad_alloc&) {
    return remember(LANNER_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return remember(LANNER_FAILED, error.what());
  }
}

std::vector<Token> lanner::read_prompt(const RequestField& request, const Tokenizer& tokenizer,
                                       std::optional<int> context) {
  const RequestField prompt = request["prompt"];
  if (!prompt) fail<InvalidRequest>("give a prompt or messages");
  if (prompt.is_list()) return read_tokens(prompt);
  if (!prompt.is_string()) prompt.reject("must be a string or a list of token ids");
  const EncodeOptions options = {.add_special = request["add_special_tokens"].flag(true)};
  return context ? encode_prompt(tokenizer, prompt.string(), *context, options)
                 : tokenizer.encode(prompt.string(), options);
}

Engine& lanner_model::engine() const {
  if (forked()) fail("a model does not survive fork(): load it in the child process");
  return *shared_engine;
}

void lanner_params::check_cancelled() const {
  if (cancelled) fail<Cancelled>("the call was cancelled");
}

const Json& lanner_params::read() const {
  if (failure) std::rethrow_exception(failure);
  check_cancelled();
  return values;
}

RequestField lanner_params::read(const std::vector<std::string_view>& known) const {
  for (const auto& [name, value] : read().items()) {
    if (value.is_null() || std::ranges::find(known, name) != known.end()) continue;
    std::string names;
    for (const std::string_view other : known) names.append(names.empty() ? "" : ", ") += other;
    fail<InvalidRequest>("'{:.60}' is not a parameter of this call, which takes {}", name, names);
  }
  return RequestField(values);
}

const char* lanner_version() { return LANNER_VERSION; }
const char* lanner_last_error() { return last_error.c_str(); }

lanner_status lanner_set_log_callback(lanner_log_callback callback, void* user_data) {
  const auto pass_on = [=](LogLevel level, std::string_view message) {
    const int number = level == LogLevel::Info      ? LANNER_LOG_INFO
                       : level == LogLevel::Warning ? LANNER_LOG_WARNING
                                                    : LANNER_LOG_ERROR;
    callback(number, std::string(message).c_str(), user_data);
  };
  return guarded([&] {
    set_log_callback(callback ? LogCallback(pass_on) : nullptr);
    return LANNER_OK;
  });
}

lanner_params* lanner_params_new() {
  lanner_params* params = nullptr;
  create(&params, [] { return lanner_params(); });
  return params;
}

void lanner_params_free(lanner_params* params) { delete params; }

void lanner_params_set_string(lanner_params* params, const char* name, const char* value) {
  change(params, name, [&](Json& slot) { slot = required(value, name); });
}

void lanner_params_set_integer(lanner_params* params, const char* name, int64_t value) {
  // The JSON parser stores a non-negative integer as unsigned, and read_tokens relies on that.
  change(params, name, [&](Json& slot) { slot = value < 0 ? Json(value) : Json(uint64_t(value)); });
}

void lanner_params_set_number(lanner_params* params, const char* name, double value) {
  change(params, name, [&](Json& slot) {
    if (!std::isfinite(value)) fail<InvalidRequest>("{} must be a finite number", name);
    slot = value;
  });
}

void lanner_params_set_flag(lanner_params* params, const char* name, int value) {
  change(params, name, [&](Json& slot) { slot = value != 0; });
}

void lanner_params_set_tokens(lanner_params* params, const char* name, const int32_t* tokens,
                              size_t count) {
  change(params, name, [&](Json& slot) {
    slot = Json::array();
    for (const Token token : std::span(count > 0 ? required(tokens, name) : nullptr, count)) {
      if (token < 0) fail<InvalidRequest>("{} has {}, which is not a token id", name, token);
      slot.push_back(static_cast<uint64_t>(token));
    }
  });
}

void lanner_params_set_json(lanner_params* params, const char* name, const char* json) {
  change(params, name, [&](Json& slot) { slot = parse_json(required(json, name), name); });
}

void lanner_params_add_string(lanner_params* params, const char* name, const char* value) {
  change(params, name, [&](Json& list) { append(list, name, required(value, name)); });
}

void lanner_params_add_message(lanner_params* params, const char* role, const char* content) {
  change(params, "messages", [&](Json& list) {
    const std::string text = required(content, "content");
    Json::array_t parts(params->images.size() - params->images_in_messages, {{"type", "image"}});
    params->images_in_messages = params->images.size();
    if (!parts.empty() && !text.empty()) parts.push_back(text_part(text));
    append(
        list, "messages",
        {{"role", required(role, "role")}, {"content", parts.empty() ? Json(text) : Json(parts)}});
  });
}

void lanner_params_add_image(lanner_params* params, const void* file, size_t size) {
  change(params, "messages", [&](const Json&) {
    // One byte past the limit is enough to be refused.
    const size_t kept = std::min<size_t>(size, kMaxImageBytes + 1);
    params->images.emplace_back(std::string(static_cast<const char*>(required(file, "file")), kept),
                                str("image {}", params->images.size() + 1));
  });
}

void lanner_params_cancel(lanner_params* params) {
  if (params) params->cancelled = true;
}

const char* lanner_result_text(const lanner_result* result, size_t* size) {
  store_size(size, result ? result->text.size() : 0);
  return result ? result->text.c_str() : "";
}

const int32_t* lanner_result_tokens(const lanner_result* result, size_t* count) {
  store_size(count, result ? result->tokens.size() : 0);
  return result ? result->tokens.data() : nullptr;
}

const float* lanner_result_floats(const lanner_result* result, size_t* rows, size_t* width) {
  store_size(rows, result && result->width > 0 ? result->floats.size() / result->width : 0);
  store_size(width, result ? result->width : 0);
  return result ? result->floats.data() : nullptr;
}

const char* lanner_result_json(const lanner_result* result) {
  return result ? result->json.c_str() : "{}";
}

void lanner_result_free(lanner_result* result) { delete result; }
