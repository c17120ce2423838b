#include "base/json.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace lanner {
namespace {

TEST(Json, ReadsAsPythonDoes) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"b": [1, -2, 1.0, null], "a": {"c": true}})", R"({"b":[1,-2,1.0,null],"a":{"c":true}})"},
      {R"({"a": 1, "b": 2, "a": {"x": []}, "c": 3})", R"({"a":{"x":[]},"b":2,"c":3})"},
      {"\xef\xbb\xbf{\r\n\"\\u00e9\": \"\\ud83d\\ude00\"\r\n}\r\n", R"({"é":"😀"})"},
  };
  for (const auto& [text, compact] : cases) EXPECT_EQ(dump_json(parse_json(text, "text")), compact);
}

TEST(Json, NamesTheSourceOfBadSyntax) {
  for (const char* text : {"", "{:", "[1,]", "{} x", "\"\xff\"", "1e999"}) {
    try {
      parse_json(text, "config.json");
      ADD_FAILURE() << text;
    } catch (const InvalidRequest& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("config.json is not valid JSON"));
    }
  }
}

TEST(Json, LimitsNesting) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_EQ(dump_json(parse_json(nested(kMaxJsonDepth), "text")), nested(kMaxJsonDepth));
  EXPECT_THROW(parse_json(nested(kMaxJsonDepth + 1), "text"), InvalidRequest);
}

TEST(Json, ReplacesInvalidUtf8WhenWriting) {
  EXPECT_EQ(dump_json("a\xe6\xad"), "\"a\xef\xbf\xbd\"");
}

}  // namespace
}  // namespace lanner
