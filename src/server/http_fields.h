#pragma once

#include <initializer_list>
#include <string_view>

#include "engine/request.h"
#include "text/chat/request_field.h"

// A field of an HTTP request that would change the answer is honoured or refused by name.

namespace lanner {

// The table's fields. Refuses those of other servers that lanner lacks.
Request read_http_fields(const RequestField& body, bool allows_token_ids = false);

struct ChatRoute {
  bool allows_choices = false;    // its reply has room for more than one answer
  bool allows_no_output = false;  // a max_tokens of 0 only fills the prefix cache
  bool allows_token_ids = false;  // its reply has a place for return_token_ids
};

// The same, for a route that answers a conversation.
Request read_chat_fields(const RequestField& body, Json&& chat, ChatRoute route = {});

// Refuses each of these members of `object`, unless it is null, false, 0 or empty.
void refuse_fields(const RequestField& object, std::initializer_list<std::string_view> names,
                   std::string_view problem = "is not supported");
// Refuses the field, unless it is absent or has the value with which it changes nothing.
void refuse_unless(const RequestField& field, const Json& neutral);

}  // namespace lanner
