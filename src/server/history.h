#pragma once

#include "server/dialects.h"

namespace lanner {

// Drops the oldest turns, each of which starts at a user's message, until the prompt leaves a
// quarter of the context for the answer. An agent's one turn may fill the context, so the oldest
// calls of the newest turn go next. The instructions, its user's message and its last calls stay.
void drop_oldest_turns(Json& chat, const ServedModel& model);

}  // namespace lanner
