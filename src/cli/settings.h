#pragma once

#include <set>
#include <string>
#include <vector>

#include "cli/command.h"

// Options that come from elsewhere than the command line. Each source sets only those that no
// earlier source has set. A bad value is a UsageError that names its source.

namespace lanner {

// From LANNER_MAX_BATCH for --max-batch, and so on.
void read_environment(Command& command);

// From a table whose keys are the options' names, with dashes or underscores. A list stands for
// repeating the option. `source` names the table in errors.
void read_settings(const Json& table, const std::string& source, const std::vector<Option>& options,
                   std::set<std::string>& given);

}  // namespace lanner
