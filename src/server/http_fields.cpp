#include "server/http_fields.h"

#include "api/request/fields.h"
#include "base/json.h"

namespace lanner {
namespace {

void refuse_vllm_fields(const RequestField& body) {
  refuse_fields(body, {"use_beam_search", "allowed_token_ids", "bad_words", "logits_processors",
                       "repetition_detection", "include_stop_str_in_output", "prompt_embeds",
                       "truncate_prompt_tokens", "chat_template", "documents", "structural_tag",
                       "return_tokens_as_token_ids"});
  refuse_unless(body["skip_special_tokens"], true);
  refuse_unless(body["include_reasoning"], true);
  if (const RequestField scores = body["prompt_logprobs"]) {
    scores.reject("is not supported; /v1/completions scores a prompt with echo and logprobs");
  }
}

void refuse_llama_cpp_fields(const RequestField& body) {
  refuse_fields(body, {"grammar", "ebnf"},
                "is not supported; give a JSON schema or a regular expression");
  refuse_fields(
      body, {"mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "top_a", "samplers",
             "lora", "n_probs", "n_indent", "post_sampling_probs", "no_repeat_ngram_size"});
  for (const char* name : {"typical_p", "tfs_z"}) refuse_unless(body[name], 1);
  for (const char* name : {"top_n_sigma", "t_max_predict_ms", "adaptive_target"}) {
    if (body[name].number() > 0) body[name].reject("is not supported");
  }
}

// Those of SGLang and of Transformers.
void refuse_other_fields(const RequestField& body) {
  refuse_fields(body, {"lora_path", "adapter"},
                "is not supported; give an adapter's name as model");
  refuse_fields(body, {"no_stop_trim", "stop_regex", "custom_logit_processor"});
  refuse_fields(body, {"max_new_tokens"}, "is not supported; give max_tokens");
  for (const char* name : {"do_sample", "separate_reasoning"}) refuse_unless(body[name], true);
  refuse_unless(body["num_beams"], 1);
}

}  // namespace

Request read_http_fields(const RequestField& body, bool allows_token_ids) {
  if (!allows_token_ids) {
    refuse_fields(body, {"return_token_ids"},
                  "is only for /v1/chat/completions and /v1/completions");
  }
  refuse_vllm_fields(body);
  refuse_llama_cpp_fields(body);
  refuse_other_fields(body);
  Request request = read_request_fields(body);
  if (body["best_of"].limit(0) > request.choices) {
    body["best_of"].reject("is not supported; ask for that many choices with n");
  }
  // The penalty always looks at the whole sequence.
  if (request.sampling.repetition_penalty.value_or(1) != 1) {
    refuse_unless(body["repeat_last_n"], -1);
  }
  return request;
}

Request read_chat_fields(const RequestField& body, Json&& chat, ChatRoute route) {
  refuse_fields(body, {"echo", "add_special_tokens"}, "is only for /v1/completions");
  Request request = read_http_fields(body, route.allows_token_ids);
  if (request.max_tokens == 0 && !route.allows_no_output) {
    request_field("max_tokens").find_in(body).reject("must be at least 1, or -1 for no limit");
  }
  if (!route.allows_choices) refuse_unless(request_field("n").find_in(body), 1);
  request.chat = std::make_shared<const Json>(std::move(chat));
  return request;
}

void refuse_fields(const RequestField& object, std::initializer_list<std::string_view> names,
                   std::string_view problem) {
  for (const std::string_view name : names) {
    const RequestField field = object[name];
    const Json& value = field.json();
    if (value != false && value != 0 && !value.empty() &&
        !(field.is_string() && field.string().empty())) {
      field.reject(problem);
    }
  }
}

void refuse_unless(const RequestField& field, const Json& neutral) {
  if (field && field.json() != neutral) {
    field.reject(str("is not supported, other than as {}", dump_json(neutral)));
  }
}

}  // namespace lanner
