#pragma once

#include <optional>

#include "server/dialects.h"
#include "server/server_state.h"

// How requests refer to stored responses. An unknown id, and another key's, get the same error.

namespace lanner {

// The request with previous_response_id and each item_reference replaced by the items that they
// stand for; or nothing, if it has neither.
std::optional<Json> with_stored_items(const RequestField& body, const ServedModel& model);

// The start of what to store for this request: its input and its owner. Nothing if it is not to be.
std::optional<StoredResponse> start_to_store(const RequestField& body, const ServedModel& model);

// GET and DELETE /v1/responses/{id}.
std::string get_response(const Lookup& lookup);
std::string delete_response(const Lookup& lookup);

}  // namespace lanner
