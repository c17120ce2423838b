// Nearly every change of a random byte breaks JSON or Jinja at its syntax, and reaches no further.
// So most changes here replace one whole value: a number, a string or a bracketed group.

#include <random>
#include <string>
#include <string_view>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t capacity);

namespace lanner {
namespace {

// clang-format off
constexpr std::string_view kAwkwardValues[] = {
    "0", "1", "2", "3", "-1", "255", "1024", "65536", "16777216", "2147483647", "2147483648",
    "-2147483648", "4294967296", "4611686018427387904", "9223372036854775807",
    "-9223372036854775807", "-9223372036854775808", "18446744073709551615", "0.5", "-0.0", "1e19",
    "1e39", "1e308", "-1e308", "5e-324", "null", "true", "false", "[]", "{}", "[[]]", "[0]",
    "[null]", R"([""])", R"({"":{}})", R"("")", R"(" ")", R"("\u0000")", R"("é😀")", R"("../a")"};
// clang-format on

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// An object's keys are left out.
std::vector<std::string_view> values_in(std::string_view text) {
  std::vector<std::string_view> values;
  std::vector<size_t> open;
  for (size_t at = 0; at < text.size();) {
    size_t start = at;
    const char first = text[at++];
    if (first == '"' || first == '\'') {
      while (at < text.size() && text[at] != first) at += text[at] == '\\' ? 2 : 1;
      if (++at < text.size() && text[at] == ':') continue;
    } else if (is_digit(first) || first == '-') {
      while (at < text.size() && (is_digit(text[at]) || text[at] == '.')) ++at;
    } else if ((first == ']' || first == '}') && !open.empty()) {
      start = open.back();
      open.pop_back();
    } else if (first == 't' && text.substr(start).starts_with("true")) {
      at += 3;
    } else {
      if (first == '[' || first == '{') open.push_back(start);
      continue;
    }
    values.push_back(text.substr(start, at - start));
  }
  return values;
}

std::string with_bytes_changed(std::string_view quoted) {
  std::string inside(quoted.substr(1, quoted.size() - 2));
  const size_t size = inside.size();
  inside.resize(size + 16);
  inside.resize(LLVMFuzzerMutate(inside.data(), size, inside.size()));
  return quoted[0] + inside + quoted[0];
}

}  // namespace
}  // namespace lanner

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t capacity, unsigned seed) {
  using namespace lanner;
  std::mt19937 random(seed);
  const std::string_view text(data, size);
  if (text.starts_with("GGUF") || random() % 3 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::vector<std::string_view> values = values_in(text);
  if (values.empty()) return LLVMFuzzerMutate(data, size, capacity);

  const auto pick = [&](const auto& list) { return list[random() % std::size(list)]; };
  const std::string_view old = pick(values);
  std::string replacement(random() % 3 == 0 ? pick(values) : pick(kAwkwardValues));
  if (old.size() > 2 && old[0] == '"' && random() % 3 == 0) replacement = with_bytes_changed(old);
  return std::string(text).replace(old.data() - data, old.size(), replacement).copy(data, capacity);
}
