#include "text/grammar/rule.h"

#include "base/json.h"
#include "text/grammar/rule_node.h"

namespace lanner {
namespace {

template <class Kind>
Rule make(Kind kind) {
  return Rule(std::make_shared<const RuleNode>(std::move(kind)));
}

}  // namespace

Rule Rule::text(std::string literal) { return make(RuleNode::Text{std::move(literal)}); }
Rule Rule::markup(std::string literal) { return make(RuleNode::Markup{std::move(literal)}); }
Rule Rule::token(Token token) { return make(token); }
Rule Rule::regex(const std::string& pattern) { return make(RuleNode::Regex{pattern}); }
Rule Rule::whitespace() { return repeat(choice({text(" "), text("\n")}), 0, 4); }

Rule Rule::text_without(std::vector<std::string> markups) {
  return make(RuleNode::TextWithout{std::move(markups)});
}

Rule Rule::through(std::string markup) { return make(RuleNode::Through{std::move(markup)}); }

Rule Rule::json(const Json& schema, const JsonOptions& options) {
  return make(RuleNode::Schema{std::make_shared<const Json>(schema), options});
}

Rule Rule::any_json() { return json(true); }
Rule Rule::any_json_object() { return json({{"type", "object"}}); }

Rule Rule::sequence(std::vector<Rule> parts) { return make(RuleNode::Sequence{std::move(parts)}); }

Rule Rule::choice(std::vector<Rule> alternatives) {
  return make(RuleNode::Choice{std::move(alternatives)});
}

Rule Rule::repeat(Rule part, int min, int max) {
  return make(RuleNode::Repeat{std::move(part), static_cast<uint32_t>(std::max(min, 0)),
                               max < 0 ? kNoLimit : static_cast<uint32_t>(max)});
}

}  // namespace lanner
