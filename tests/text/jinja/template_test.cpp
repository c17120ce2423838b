// What jinja2 cannot be asked: where bytes came from, and the limits.

#include "text/jinja/template.h"

#include <gtest/gtest.h>

#include <ranges>

namespace lanner::jinja {
namespace {

constexpr Limits kSmall{.steps = 100'000, .text_bytes = 1 << 16, .memory_bytes = 1 << 20};

// The request's bytes are put between « and ».
std::string render(const std::string& source, const Limits& limits = kSmall) {
  const auto marked = [](const char* text) { return Value(Text(text, Origin::Request)); };
  const Dict variables =
      Dict::of({{"x", marked(" a<é>\"b ")}, {"d", Dict::of({{marked("k"), marked("v\n")}})}});
  try {
    MarkedText result = Template(source).render(variables, limits);
    for (const ByteRange& range : result.from_request | std::views::reverse) {
      result.text.insert(range.end, "»").insert(range.begin, "«");
    }
    return result.text;
  } catch (const Error& error) {
    return error.what();
  }
}

std::string repeated(std::string_view text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

TEST(Template, RemembersWhatCameFromTheRequest) {
  const std::pair<const char*, const char*> cases[] = {
      {"[{{ x }}]", "[« a<é>\"b »]"},
      {"{{ ('[' + x ~ ']')[::-1] }}", "]« b\">é<a »["},
      {"{{ ('[' + x)[0:3] }}{{ x[3] }}", "[« aé»"},
      {"{{ x|trim|upper }}", "«A<É>\"B»"},
      {"{{ x.split('é')|join('-') }}", "« a<»-«>\"b »"},
      {"{{ x.replace('<é>', '|') }}", "« a»|«\"b »"},
      {"{{ '[?]'|replace('?', d.k) }}", "[«v\n»]"},
      {"{{ d|tojson }}", "{\"«k»\": \"«v\\n»\"}"},
      {"{{ x|tojson(ensure_ascii=true) }}", "\"« a<\\u00e9>\\\"b »\""},
      {"{{ d }}", "{'«k»': '«v\\n»'}"},
      {"{{ '%s-%s' % (d|first, 1) }}{{ '<{}>'.format(d|first) }}", "«k»-1<«k»>"},
      {"{{ x|trim|e }}", "«a&lt;é&gt;&#34;b»"},
      {"{{ (d.k ~ d.k)|indent(1) }}", "«v»\n «v»\n"},
      {"{% for c in x[:2] %}{{ c }},{% endfor %}", "« »,«a»,"},
      {"{% macro m(v) %}({{ v }}){% endmacro %}{% set t %}{{ m(d.k) }}{% endset %}{{ t * 2 }}",
       "(«v\n»)(«v\n»)"},
      {"{{ strftime_now(d|first) }}", "«k»"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(render(source), expected) << source;
}

TEST(Template, StopsWhatRunsAway) {
  const std::string grow = "{% set n = namespace(v=x) %}{% for i in range(300) %}{% set n.v = ";
  const std::pair<std::string, const char*> cases[] = {
      {"{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}", "steps"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursed more than 1024"},
      {"{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursed more than 1024"},
      {grow + "n.v + n.v %}{% endfor %}", "text of more than 65536"},
      {grow + "[n.v] %}{% endfor %}", "nested more than 256"},
      {grow + "[n.v].index %}{% endfor %}", "nested more than 256"},
      {grow + "[n.v, n.v] %}{% if n.v != n.v %}{% endif %}{% endfor %}", "steps"},
      {grow + "namespace(a=n.v, b='x' * 99 * 99) %}{% endfor %}", "memory"},
      {"{{ 'x' * 10**12 }}", "text of more than"},
      {"{{ [1] * 10**12 }}", "memory"},
      {"{{ x|center(10**12) }}", "text of more than"},
      {"{{ d|tojson(indent=10**12) }}", "text of more than"},
      {"{{ '%999999999d' % 1 }}", "too wide"},
      {"{{ range(10**12) }}", "over 100000 items"},
      {"{{ 2 ** 64 }}", "64 bits"},
      {"{{ " + repeated("(", 1000) + " }}", "nested too deeply"},
      {"{{ " + repeated("not ", 1000) + "1 }}", "nested too deeply"},
      {"{{ " + repeated("-", 1000) + "1 }}", "nested too deeply"},
      {"{{ 1" + repeated(" + 1", 1000) + " }}", "too long"},
      {repeated("{% if 1 %}", 1000), "nested too deeply"},
      {std::string(kMaxSourceBytes + 1, 'x'), "longer than"},
  };
  for (const auto& [source, expected] : cases) {
    const std::string error = render(source);
    EXPECT_NE(error.find(expected), error.npos)
        << source.substr(0, 200) << ": " << error.substr(0, 99);
  }
}

TEST(Template, FreesWhatItNoLongerHolds) {
  EXPECT_EQ(render("{% set big = 'x' * 9999 %}{% for i in range(200) %}{% set y = big ~ i %}"
                   "{% endfor %}done"),
            "done");
}

TEST(Template, SurvivesWhatOutlivesItsScope) {
  const std::string start = "{% set n = namespace() %}{% set n.n = n %}{% for i in 'ab' if i %}";
  EXPECT_EQ(render(start + "{% set n.l = loop %}{% endfor %}{{ n.n.l.length }}"), "2");
  EXPECT_EQ(render(start + "{% set c = loop.changed(loop) %}{% endfor %}done"), "done");
  EXPECT_EQ(render(start + "{% macro m() %}{% endmacro %}{% set n.m = m %}{% endfor %}{{ n.m() }}"),
            "line 1: 'm' is called outside its scope");
}

TEST(Template, ErrorsNameTheLine) {
  EXPECT_EQ(render("a\r\n\r\n{{ d.nope.more }}"), "line 3: 'nope' is undefined");
  EXPECT_EQ(render("a\n{% if x %}"), "line 2: expected 'endif', but the template ends");
  EXPECT_EQ(render("{% include 'f' %}"), "line 1: the tag 'include' is unknown or out of place");
  EXPECT_EQ(render("{{ raise_exception('No.') }}"), "No.");
}

TEST(Template, EveryCutOfATemplateRendersOrFailsCleanly) {
  const std::string source =
      "{# c #}{%- raw -%} r {% endraw %}{% macro m(a, b=1.5e1) %}{{ a ~ b }}{% endmacro %}"
      "{% for k, v in d|items if k is not none %}{{ m('\\u00e9\\n', b={'a': (1,)}['a'][-1:]) }}"
      "{% else %}{% endfor %}";
  EXPECT_EQ(render(source), "r é\n(1,)");
  for (size_t size = 0; size < source.size(); ++size) {
    EXPECT_NO_THROW(render(source.substr(0, size)));
    EXPECT_NO_THROW(render(source.substr(0, size) + source.substr(size + 1)));
  }
}

}  // namespace
}  // namespace lanner::jinja
