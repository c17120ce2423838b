#include "server/api_error.h"

#include "base/json.h"
#include "engine/engine.h"

namespace lanner {
namespace {

const char* error_type(int status, ErrorShape shape) {
  const bool anthropic = shape == ErrorShape::Anthropic;
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 413 && anthropic) return "request_too_large";
  if (status < 500) return "invalid_request_error";
  if (status == 503) return "overloaded_error";
  return anthropic ? "api_error" : "server_error";
}

// Agents recognize Anthropic's wording, and OpenAI's code, and shorten their history.
ApiError too_long(const PromptTooLong& error, int context, ErrorShape shape) {
  if (shape != ErrorShape::Anthropic) return {400, error.what(), "context_length_exceeded"};
  const bool past_context = error.prompt_tokens > static_cast<size_t>(context);
  return {400, str("prompt is too long: {} tokens > {} maximum", error.prompt_tokens,
                   past_context ? context : error.max_prompt_tokens)};
}

}  // namespace

ErrorShape error_shape_of(std::string_view path) {
  if (path.starts_with("/api/")) return ErrorShape::Ollama;
  return path.starts_with("/v1/messages") ? ErrorShape::Anthropic : ErrorShape::OpenAi;
}

std::string ApiError::body(ErrorShape shape) const {
  if (shape == ErrorShape::Ollama) return dump_json({{"error", what()}});
  Json error = {{"type", error_type(status, shape)}, {"message", what()}};
  if (shape == ErrorShape::Anthropic) return dump_json({{"type", "error"}, {"error", error}});
  error["param"] = nullptr;
  error["code"] = code ? Json(code) : Json();
  return dump_json({{"error", error}});
}

ApiError current_api_error(const Engine* engine, ErrorShape shape) {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const PromptTooLong& error) {
    return too_long(error, engine ? engine->context() : error.max_prompt_tokens, shape);
  } catch (const InvalidRequest& error) {
    return {400, error.what()};
  } catch (const Overloaded& error) {
    return {503, error.what()};
  } catch (const Cancelled&) {
    return {503, "the server shut down before the answer was complete"};
  } catch (const ModelFailure& error) {
    return {500, error.what()};
  } catch (const std::bad_alloc&) {
    return {503, "the server is out of memory"};
  } catch (const Error& error) {
    // With a sound device, what remains is a limit that the request ran into.
    return {engine && engine->healthy() ? 400 : 500, error.what()};
  } catch (const Json::exception& error) {
    return {400, str("the request has a value of the wrong type: {}", error.what())};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace lanner
