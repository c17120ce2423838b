#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "text/chat/request_field.h"

// The parts of a request that the dialects spell alike.

namespace lanner {

// Sampling, stop tokens and vLLM's additions, `structured_outputs` among them.
Request read_settings(const RequestField& body);

// Sets the request's constraint, which `source` gave, and refuses a second one.
void constrain(Request& request, const RequestField& source, Rule rule);
// From a JSON schema, or from its text.
Rule schema_rule(const RequestField& schema);
Rule regex_rule(const RequestField& regex);

// A string, or a list of them.
std::vector<std::string> read_stops(const RequestField& stop);

std::vector<Token> read_tokens(const RequestField& list);

// {"type": "text"}, {"type": "json_object"} or {"type": "json_schema"}, with the schema beside the
// type or under "json_schema". Sets the request's constraint.
void read_format(const RequestField& format, Request& request);

// Message content, a string or any dialect's list of parts, as a chat template takes it. What is
// not text is an error, except in a tool's result: there a placeholder lets an agent go on.
enum class Author : uint8_t { Participant, Tool };
Json read_content(const RequestField& content, Author author);
Json read_content_part(const RequestField& part, Author author);

// A conversation with no messages yet, and the request's `chat_template_kwargs`.
Json new_chat(const RequestField& body);

// As a chat completion request has them.
Json function_tool(const std::string& name, const RequestField& description, const Json& parameters,
                   const RequestField& strict);
Json function_call(const std::string& id, const std::string& name, const std::string& arguments);
Json function_choice(const std::string& name);

}  // namespace lanner
