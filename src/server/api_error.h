#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace lanner {

class Engine;

enum class ErrorShape : uint8_t { OpenAi, Anthropic, Ollama };
ErrorShape error_shape_of(std::string_view path);

// A refusal or a failure, with its HTTP status.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, const char* code = nullptr)
      : Error(message), status(status), code(code) {}

  std::string body(ErrorShape shape) const;

  int status;
  const char* code;  // one of OpenAI's, for clients that act on it; may be null
};

// What to tell the client of the exception that is being handled. `engine` is null unless the
// request has come as far as its model.
ApiError current_api_error(const Engine* engine, ErrorShape shape);

}  // namespace lanner
