#pragma once

#include <string>

#include "server/dialects.h"
#include "server/server_state.h"

// The routes that answer without running a model. Each returns JSON.

namespace lanner {

extern const char* const kServerVersion;

std::string list_models(const Lookup& lookup);
std::string describe_model(const Lookup& lookup);
std::string server_version(const Lookup& lookup);

std::string count_message_tokens(const RequestField& body, const ServedModel& model);
std::string tokenize(const RequestField& body, const ServedModel& model);
std::string detokenize(const RequestField& body, const ServedModel& model);
std::string tokenizer_info(const RequestField& body, const ServedModel& model);

}  // namespace lanner
