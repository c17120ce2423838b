#include "cli/output.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/json.h"

namespace lanner {

void print(std::string_view text, std::FILE* to) {
  const bool written = std::fwrite(text.data(), 1, text.size(), to) == text.size();
  if ((!written || std::fflush(to) != 0) && to == stdout) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_json(const Json& value) { print(dump_json(value) + '\n'); }

std::string printable(std::string text) {
  std::erase_if(text, [](unsigned char c) { return c < 0x20 && c != '\n' && c != '\t'; });
  return text;
}

std::string format_table(const std::vector<TableRow>& rows, size_t text_columns) {
  std::vector<size_t> widths;
  for (const TableRow& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const TableRow& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += (i < text_columns ? row[i] + padding : padding + row[i]) + "  ";
    }
    table += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return printable(table);
}

}  // namespace lanner
