// Loading, and the calls that give one result.

#include <algorithm>
#include <climits>

#include "api/options.h"
#include "api/request/chat.h"
#include "api/request/images.h"
#include "base/progress.h"
#include "c/handles.h"

using namespace lanner;

namespace {

// A program queues only its own work, so this is merely a guard against a runaway loop.
constexpr int kMaxWaiting = 1 << 20;

EngineOptions read_options(const char* model, const lanner_params& params) {
  EngineOptions options{.model = model, .max_waiting = kMaxWaiting};
  if (options.model.empty()) fail<InvalidRequest>("the model's name is empty");
  const std::vector<Option> table = option_table(options);
  std::vector<std::string_view> names = {"prefix_cache"};  // the opposite of no_prefix_cache
  for (const Option& option : table) names.push_back(option.name);
  const RequestField given = params.read(names);
  options.prefix_cache = given["prefix_cache"].flag(true);
  for (const Option& option : table) {
    if (given[option.name]) option.value.read(given[option.name]);
  }
  if (options.tensor_parallel > 1) {
    fail<InvalidRequest>(
        "tensor_parallel starts copies of the running program, which a library must not do; "
        "use `lanner serve --tensor-parallel {}`",
        options.tensor_parallel);
  }
  return options;
}

std::optional<int> read_truncation(const RequestField& request) {
  const RequestField truncate = request["truncate"];
  if (!truncate.json().is_boolean()) return truncate.integer(1, INT_MAX);
  return truncate.flag(false) ? std::optional(-1) : std::nullopt;
}

// A single string counts as a list of one.
std::vector<RequestField> read_inputs(const RequestField& field) {
  return field.required().is_string() ? std::vector{field} : field.items();
}

KeepWaiting until_cancelled(const lanner_params* params) {
  return [params] { return !params->cancelled; };
}

lanner_result floats_result(std::vector<float> floats, size_t width, int64_t prompt_tokens) {
  return {.json = str(R"({{"usage":{{"prompt_tokens":{}}}}})", prompt_tokens),
          .floats = std::move(floats),
          .width = width};
}

}  // namespace

lanner_status lanner_load(const char* name, const lanner_params* options, lanner_model** model) {
  return create(model, [&] {
    const lanner_params defaults;
    const lanner_params& given = options ? *options : defaults;
    const ProgressCheck check([&] { given.check_cancelled(); });
    auto engine = std::make_shared<Engine>(read_options(required(name, "name"), given));
    given.check_cancelled();
    return lanner_model{std::move(engine)};
  });
}

void lanner_model_free(lanner_model* model) {
  if (model && !model->forked()) delete model;
}

lanner_status lanner_model_info(lanner_model* model, lanner_result** result) {
  return create(result, [&] {
    const Engine& engine = required(model, "model")->engine();
    const Statistics statistics = engine.statistics();
    return lanner_result{.json = dump_json({{"family", engine.model().family},
                                            {"task", task_name(engine.model().task)},
                                            {"device", engine.device().name},
                                            {"context", engine.context()},
                                            {"vocabulary_size", engine.model().vocabulary_size},
                                            {"running", statistics.running},
                                            {"waiting", statistics.waiting},
                                            {"steps", statistics.steps}})};
  });
}

lanner_status lanner_tokenize(lanner_model* model, const lanner_params* request,
                              lanner_result** result) {
  return create(result, [&] {
    const ModelText& text = required(model, "model")->engine().text();
    // Unknown parameters are ignored, so that a request can be counted before it is sent.
    const RequestField fields(required(request, "request")->read());
    if (!fields["messages"]) return lanner_result{.tokens = read_prompt(fields, text.tokenizer)};
    return lanner_result{.tokens = encode_with_images(chat_of_chat_completion(fields), text,
                                                      {.attached = request->images})};
  });
}

lanner_status lanner_detokenize(lanner_model* model, const lanner_params* request,
                                lanner_result** result) {
  return create(result, [&] {
    const Engine& engine = required(model, "model")->engine();
    const RequestField fields =
        required(request, "request")->read({"tokens", "skip_special_tokens"});
    const std::vector<Token> tokens = read_tokens(fields["tokens"].required());
    const int size = std::max(engine.model().vocabulary_size, engine.text().tokenizer.size());
    for (const Token token : tokens) {
      if (token < size) continue;
      fields["tokens"].reject(str("has {}, outside the vocabulary of {}", token, size));
    }
    const DecodeOptions options{.keep_special = !fields["skip_special_tokens"].flag(false),
                                .starts_text = true};
    return lanner_result{.text = engine.text().tokenizer.decode(tokens, options)};
  });
}

lanner_status lanner_embed(lanner_model* model, const lanner_params* request,
                           lanner_result** result) {
  return create(result, [&] {
    Engine& engine = required(model, "model")->engine();
    const RequestField fields =
        required(request, "request")
            ->read({"input", "truncate", "normalize", "dimensions", "prompt_name", "adapter"});
    EmbedRequest embed{.truncate = read_truncation(fields),
                       .dimensions = fields["dimensions"].integer(1, INT_MAX)};
    if (const RequestField flag = fields["normalize"]) embed.normalize = flag.flag(false);
    if (const RequestField name = fields["prompt_name"]) embed.prompt_name = name.string();
    if (const RequestField name = fields["adapter"]) embed.adapter = name.string();
    const RequestField input = fields["input"];
    if (input.is_list() && !input.json().empty() && input.json()[0].is_number()) {
      embed.inputs.emplace_back(read_tokens(input));
    } else {
      for (const RequestField& item : read_inputs(input)) {
        embed.inputs.push_back(item.is_list() ? EmbedInput(read_tokens(item)) : item.string());
      }
    }
    Embeddings done = engine.embed(embed, until_cancelled(request));
    return floats_result(std::move(done.values), done.width, done.prompt_tokens);
  });
}

lanner_status lanner_rerank(lanner_model* model, const lanner_params* request,
                            lanner_result** result) {
  return create(result, [&] {
    Engine& engine = required(model, "model")->engine();
    const RequestField fields =
        required(request, "request")->read({"query", "documents", "truncate", "adapter"});
    RerankRequest rerank{.query = fields["query"].string(), .truncate = read_truncation(fields)};
    if (const RequestField name = fields["adapter"]) rerank.adapter = name.string();
    for (const RequestField& document : read_inputs(fields["documents"])) {
      rerank.documents.push_back(document.string());
    }
    Relevance done = engine.rerank(rerank, until_cancelled(request));
    return floats_result(std::move(done.scores), 1, done.prompt_tokens);
  });
}
