#include "text/chat/call_text.h"

namespace lanner {

CallText call_text_for(std::string_view chat_template) {
  const auto writes = [&](std::string_view markup) {
    return chat_template.find(markup) != chat_template.npos;
  };
  constexpr std::string_view kName = R"({"name": ")";
  if (writes("<｜tool▁calls▁begin｜>")) {
    CallText form{"<｜tool▁calls▁begin｜>",
                  "<｜tool▁call▁begin｜>",
                  "<｜tool▁sep｜>",
                  "<｜tool▁call▁end｜>",
                  "",
                  "<｜tool▁calls▁end｜>"};
    if (!writes("```json")) return form;
    return {form.open,     "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            "\n```json\n", "\n```<｜tool▁call▁end｜>",
            "\n",          form.close};
  }
  const bool is_phi = writes("<|/tool|>");
  if (is_phi || (writes("<|start_of_role|>") && writes("<|tool_call|>"))) {
    return {.open = "<|tool_call|>[",
            .head = kName,
            .tail = "}",
            .separator = ", ",
            .close = is_phi ? "]<|/tool_call|>" : "]"};
  }
  if (writes("<|start_header_id|>")) {
    return {.head = kName, .middle = R"(", "parameters": )", .tail = "}"};
  }
  return {};
}

}  // namespace lanner
