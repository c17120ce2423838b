#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/reply.h"
#include "text/chat/request_field.h"

namespace lanner {

// The envelope that chat and text completions share: an id, a list of choices, and the usage.
class ChunkedReply : public Reply {
 public:
  void end(const Usage& usage) final;

 protected:
  // `object` names the body, or each chunk of a stream.
  ChunkedReply(const RequestField& body, std::string_view id_prefix, std::string_view object,
               const std::string& model);

  // A chunk with this one choice, which is JSON.
  void send_choice(std::string_view choice);
  // For a reply that is not streamed: the JSON of each choice.
  virtual std::vector<std::string> take_choices() = 0;

  // For return_token_ids: a member to add to an object, after a comma. Else nothing.
  std::string ids_member(std::string_view key, std::span<const Token> tokens) const;
  // Such members go beside the choices of the next chunk, or of the body.
  void add_to_envelope(const std::string& members) { more_members_ += members; }

 private:
  std::string envelope(std::vector<std::string> choices, const Usage& usage) const;

  bool include_usage_, with_token_ids_;
  std::string more_members_;
  std::string opening_;  // up to the choices; the same in every chunk, so it is serialized once
};

}  // namespace lanner
