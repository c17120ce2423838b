#include "server/routes/retrieval_routes.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <numeric>

#include "api/request/fields.h"
#include "api/request/reply_values.h"
#include "base/base64.h"
#include "base/float_list.h"
#include "base/json.h"
#include "server/api_error.h"
#include "server/http_fields.h"

namespace lanner {
namespace {

constexpr size_t kMaxInputs = 2048, kMaxDocuments = 10'000;

std::optional<int> read_truncation(const RequestField& body, const ServedModel& model) {
  refuse_unless(body["truncation_side"], "right");
  const RequestField tokens = body["truncate_prompt_tokens"];
  return !tokens && model.defaults.truncates ? -1 : tokens.integer(-1, INT_MAX);
}

std::string read_cache_salt(const RequestField& body) {
  Request request;
  request_field("cache_salt").read(body["cache_salt"], request);
  return request.cache_salt;
}

// Each is a string, or an object with a text.
std::vector<std::string> read_documents(const RequestField& field) {
  if (field.required().is_list() && field.json().size() > kMaxDocuments) {
    field.reject(str("has more than the limit of {} entries", kMaxDocuments));
  }
  std::vector<std::string> documents;
  for (const RequestField& item : field.is_string() ? std::vector{field} : field.items()) {
    documents.push_back((item.json().is_object() ? item["text"] : item).required().string());
  }
  return documents;
}

template <class Work>
auto naming_truncation(const Work& work) {
  try {
    return work();
  } catch (const PromptTooLong& error) {
    throw ApiError(400, str("{} with \"truncate_prompt_tokens\": -1", error.what()),
                   "context_length_exceeded");
  }
}

Json usage_of(int64_t tokens) { return {{"prompt_tokens", tokens}, {"total_tokens", tokens}}; }

std::string quoted_base64(std::span<const float> vector) {
  static_assert(std::endian::native == std::endian::little);
  return '"' + to_base64({reinterpret_cast<const char*>(vector.data()), vector.size_bytes()}) + '"';
}

}  // namespace

std::vector<EmbedInput> read_embedding_inputs(const RequestField& field) {
  if (field.required().is_list() && field.json().empty()) field.reject("is empty");
  const bool batch = field.is_list() && !field.json()[0].is_number();
  if (batch && field.json().size() > kMaxInputs) {
    field.reject(str("has more than the limit of {} entries", kMaxInputs));
  }
  std::vector<EmbedInput> inputs;
  for (const RequestField& input : batch ? field.items() : std::vector{field}) {
    if (!input.is_string() && !input.is_list()) input.reject("must be a string or token ids");
    inputs.push_back(input.is_string() ? EmbedInput(input.string()) : read_tokens(input));
  }
  return inputs;
}

RetrievalReply answer_embeddings(const RequestField& body, const ServedModel& model) {
  refuse_unless(body["add_special_tokens"], true);
  const std::string format = body["encoding_format"] ? body["encoding_format"].string() : "float";
  if (format != "float" && format != "base64") {
    body["encoding_format"].reject("must be float or base64");
  }
  EmbedRequest request{
      .inputs = read_embedding_inputs(body["input"]),
      .truncate = read_truncation(body, model),
      .dimensions = body["dimensions"].integer(1, model.engine.model().output_width()),
      .cache_owner = model.api_key,
      .cache_salt = read_cache_salt(body),
      .adapter = model.adapter};
  if (body["normalize"]) request.normalize = body["normalize"].flag(true);
  if (body["prompt_name"]) request.prompt_name = body["prompt_name"].string();
  const Embeddings embeddings =
      naming_truncation([&] { return model.engine.embed(request, model.keep_waiting); });

  // By hand: a tree of JSON would take 16 bytes for each float, and print it as a double.
  std::string reply = R"({"object":"list","data":[)";
  for (size_t i = 0; i < embeddings.size(); ++i) {
    reply += str(R"({}{{"object":"embedding","index":{},"embedding":{}}})", i > 0 ? "," : "", i,
                 format == "float" ? float_list(embeddings[i]) : quoted_base64(embeddings[i]));
  }
  reply += str(R"(],"model":{},"usage":{}}})", dump_json(model.name),
               dump_json(usage_of(embeddings.prompt_tokens)));
  return {std::move(reply), embeddings.prompt_tokens};
}

RetrievalReply answer_rerank(const RequestField& body, const ServedModel& model) {
  refuse_fields(body, {"instruction", "max_tokens_per_doc", "rank_fields"});
  refuse_unless(body["use_activation"], true);
  const RerankRequest request{.query = body["query"].required().string(),
                              .documents = read_documents(body["documents"]),
                              .truncate = read_truncation(body, model),
                              .cache_owner = model.api_key,
                              .cache_salt = read_cache_salt(body),
                              .adapter = model.adapter};
  const auto top = static_cast<size_t>(body["top_n"].limit(0).value_or(0));
  const bool with_documents = body["return_documents"].flag(true);
  const Relevance relevance =
      naming_truncation([&] { return model.engine.rerank(request, model.keep_waiting); });

  std::vector<size_t> order(relevance.scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t i) { return relevance.scores[i]; });
  if (top > 0 && top < order.size()) order.resize(top);
  Json results = Json::array();
  for (const size_t i : order) {
    results.push_back({{"index", i}, {"relevance_score", relevance.scores[i]}});
    if (with_documents) results.back()["document"] = {{"text", request.documents[i]}};
  }
  return {dump_json({{"id", new_id("rerank-")},
                     {"model", model.name},
                     {"usage", usage_of(relevance.prompt_tokens)},
                     {"results", results}}),
          relevance.prompt_tokens};
}

}  // namespace lanner
