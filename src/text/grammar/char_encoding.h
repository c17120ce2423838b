#pragma once

#include "text/grammar/automaton.h"

namespace lanner {

// The bytes of any one character of the set: its UTF-8 or, in a JSON string, an escape.
Term encode_character(Automaton& automaton, const CharSet& set, Escaping escaping);

}  // namespace lanner
