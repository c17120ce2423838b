#include "engine/run/retriever.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "base/json.h"
#include "base/option_name.h"
#include "engine/run/prompt_length.h"
#include "program/table_size.h"
#include "text/jinja/template.h"

namespace lanner {
namespace {

constexpr std::chrono::milliseconds kAskInterval{50};
// Two steps can be in flight while the next is planned.
constexpr size_t kJobsInFlight = 3;
constexpr int kStepsInJob = 2;

class InputTooLong final : public PromptTooLong {
 public:
  InputTooLong(const std::string& input, size_t tokens, int context, bool estimated = false)
      : PromptTooLong(tokens, context, context),
        message_(str("{} has {}{} tokens. This model's maximum context length is {} tokens; "
                     "shorten it, "
                     "or ask for truncation",
                     input, estimated ? "about " : "", tokens, context)) {}

  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// Of a text that is far too long, only the start is tokenized.
std::vector<Token> encode_input(const Tokenizer& tokenizer, std::string_view text, int context,
                                bool truncates, const EncodeOptions& options = {}) {
  TextStart start = encode_start(tokenizer, text, context, options);
  if (start.is_whole() || truncates) return std::move(start.tokens);
  throw InputTooLong("an input", start.total_tokens, context, /*estimated=*/true);
}

// A request's unfinished jobs, oldest first. Destroying it cancels them.
class JobQueue {
 public:
  JobQueue(Loop& loop, std::atomic<int>& requests, const KeepWaiting& keep_waiting)
      : loop_(loop), requests_(requests), keep_waiting_(keep_waiting), earlier_(requests++) {}
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;

  ~JobQueue() {
    --requests_;
    for (const std::shared_ptr<Job>& job : jobs_) {
      job->mailbox.cancel();
      loop_.revisit(*job);
    }
  }

  int earlier_requests() const { return earlier_; }
  size_t size() const { return jobs_.size(); }

  void push(std::shared_ptr<Job> job) { loop_.submit({&jobs_.emplace_back(std::move(job)), 1}); }

  // Waits for the oldest, and appends its rows.
  void pop(std::vector<float>& values) {
    Job& job = *jobs_.front();
    for (std::vector<Event> finish; finish.empty();) {
      const Mailbox::State state = job.mailbox.take(finish, next_question_);
      if (state == Mailbox::State::Failed) job.mailbox.rethrow_failure();
      if (state == Mailbox::State::Cancelled || !is_wanted()) {
        fail<Cancelled>("the request was cancelled");
      }
    }
    values.insert(values.end(), job.pooled.begin(), job.pooled.end());
    jobs_.pop_front();
  }

 private:
  bool is_wanted() {
    if (Clock::now() < next_question_) return true;
    next_question_ = Clock::now() + kAskInterval;
    return !keep_waiting_ || keep_waiting_();
  }

  Loop& loop_;
  std::atomic<int>& requests_;
  const KeepWaiting& keep_waiting_;
  int earlier_;
  Clock::time_point next_question_ = Clock::now() + kAskInterval;
  std::deque<std::shared_ptr<Job>> jobs_;
};

template <class Tokens>
std::span<const Token> at_most(const Tokens& tokens, size_t count) {
  return std::span(tokens).first(std::min(count, tokens.size()));
}

// The lengths that `tokenizers` leaves a pair: the longer text gives way until they are alike.
std::pair<size_t, size_t> share_room(size_t first, size_t second, size_t room) {
  const size_t shorter = std::min({first, second, room / 2});
  return first > second ? std::pair(room - shorter, shorter) : std::pair(shorter, room - shorter);
}

int64_t count_tokens(std::span<const TypedTokens> inputs) {
  int64_t tokens = 0;
  for (const TypedTokens& input : inputs) tokens += std::ssize(input.tokens);
  return tokens;
}

// Sentence-transformers gives the chat template a message for each text, after any prompt.
std::array<std::string, 3> text_around_pair(const RetrievalConfig& config, const ModelText& model) {
  constexpr std::string_view kQuery = "{query}", kDocument = "{document}";
  std::string text = config.pair_text;
  if (text.empty()) {
    Json variables = parse_json(config.template_variables, "the template's variables");
    Json& messages = variables["messages"] = Json::array();
    const auto add = [&](const char* role, std::string_view content) {
      messages.push_back({{"role", role}, {"content", content}});
    };
    if (!config.default_prompt.empty()) add("system", config.default_prompt);
    add("query", kQuery);
    add("document", kDocument);
    const auto dict = jinja::Value::from_json(variables, jinja::Origin::Template);
    text = jinja::Template(model.chat_template.source()).render(dict.dict()).text;
  }
  const size_t query = text.find(kQuery), document = text.find(kDocument, query);
  if (document == text.npos || text.rfind(kQuery) != query || text.rfind(kDocument) != document) {
    fail("the model reranks, but its template does not write a query and then a document");
  }
  const size_t between = query + kQuery.size();
  return {text.substr(0, query), text.substr(between, document - between),
          text.substr(document + kDocument.size())};
}

void normalize(std::span<float> vector) {
  double squares = 0;
  for (const double x : vector) squares += x * x;
  const double length = std::max(std::sqrt(squares), 1e-12);
  for (float& x : vector) x = static_cast<float>(x / length);
}

}  // namespace

Retriever::Retriever(RetrievalConfig config, const ModelPlan& plan, const ModelText& text,
                     const AdapterSet& adapters, Loop& loop, MemoryBudget& budget, int max_requests)
    : config_(std::move(config)),
      plan_(plan),
      text_(text),
      adapters_(adapters),
      loop_(loop),
      budget_(budget),
      token_types_(table_size(plan.model.program, Embed::By::Type).value_or(1)),
      max_requests_(max_requests) {
  if (config_.judges) around_pair_ = text_around_pair(config_, text);
}

Embeddings Retriever::embed(const EmbedRequest& request, const KeepWaiting& keep_waiting) {
  const int whole = plan_.model.output_width(), width = request.dimensions.value_or(whole);
  if (width < 1 || width > whole) {
    fail<InvalidRequest>("{} is {}, and must be from 1 to {}", field_name("dimensions"), width,
                         whole);
  }
  const Tokenizer& tokenizer = text_.tokenizer;
  const std::string& prompt = prompt_named(request.prompt_name);
  const size_t special_tokens = tokenizer.frame({}).size();
  std::vector<TypedTokens> inputs(request.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const auto* text = std::get_if<std::string>(&request.inputs[i])) {
      const size_t most = room(request.truncate, special_tokens);
      const std::vector<Token> tokens = encode_input(
          tokenizer, prompt + *text, plan_.memory.limits.context, request.truncate.has_value());
      inputs[i].tokens = tokenizer.frame(at_most(tokens, most));
    } else {
      const auto kept =
          at_most(std::get<std::vector<Token>>(request.inputs[i]), room(request.truncate, 0));
      inputs[i].tokens.assign(kept.begin(), kept.end());
    }
    check(inputs[i], "input", i);
  }

  Embeddings result{.width = width, .prompt_tokens = count_tokens(inputs)};
  std::vector<float>& values = result.values = run(inputs, adapters_.choose(request), keep_waiting);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::span vector = std::span(values).subspan(i * width, width);
    if (i > 0 && width < whole) std::copy_n(&values[i * whole], width, vector.begin());
    if (request.normalize.value_or(config_.normalize)) normalize(vector);
  }
  values.resize(inputs.size() * width);
  return result;
}

std::vector<TypedTokens> Retriever::encoder_pairs(const RerankRequest& request) const {
  const Tokenizer& tokenizer = text_.tokenizer;
  // A document that spells a separator must not be able to end itself.
  const auto encode = [&](const std::string& text) {
    const ByteRange all{0, text.size()};
    return encode_input(tokenizer, text, plan_.memory.limits.context, request.truncate.has_value(),
                        {.from_request = {&all, 1}});
  };
  const size_t most = room(request.truncate, tokenizer.frame({}, {}).tokens.size());
  const std::vector<Token> query = encode(config_.default_prompt + request.query);
  std::vector<TypedTokens> pairs;
  for (const std::string& text : request.documents) {
    const std::vector<Token> document = encode(text);
    const auto [first, second] = share_room(query.size(), document.size(), most);
    pairs.push_back(tokenizer.frame(at_most(query, first), at_most(document, second)));
    check(pairs.back(), "the query with document", pairs.size() - 1);
  }

  return pairs;
}

// The text that follows the document asks the question, so it is never cut.
std::vector<TypedTokens> Retriever::decoder_pairs(const RerankRequest& request) const {
  const auto& [before, between, after] = around_pair_;
  const std::vector<Token> question = text_.tokenizer.encode(after);
  const size_t most = room(request.truncate, question.size());
  const std::string start = before + request.query + between;
  std::vector<TypedTokens> pairs;
  for (const std::string& document : request.documents) {
    const ByteRange plain[] = {{before.size(), before.size() + request.query.size()},
                               {start.size(), start.size() + document.size()}};
    std::vector<Token> tokens =
        encode_input(text_.tokenizer, start + document, plan_.memory.limits.context,
                     request.truncate.has_value(), {.from_request = plain});
    tokens.resize(std::min(tokens.size(), most));
    tokens.insert(tokens.end(), question.begin(), question.end());
    pairs.push_back({std::move(tokens)});
    check(pairs.back(), "the query with document", pairs.size() - 1);
  }
  return pairs;
}

Relevance Retriever::rerank(const RerankRequest& request, const KeepWaiting& keep_waiting) {
  std::vector<TypedTokens> pairs = config_.judges ? decoder_pairs(request) : encoder_pairs(request);
  Relevance result{.prompt_tokens = count_tokens(pairs)};
  result.scores = run(pairs, adapters_.choose(request), keep_waiting);
  if (config_.sigmoid) {
    for (float& score : result.scores) score = 1 / (1 + std::exp(-score));
  }
  return result;
}

const std::string& Retriever::prompt_named(const std::optional<std::string>& name) const {
  if (!name) return config_.default_prompt;
  if (const auto found = config_.prompts.find(*name); found != config_.prompts.end()) {
    return found->second;
  }
  std::string names;
  for (const auto& [known, prompt] : config_.prompts) {
    names += str("{}{:.40}", names.empty() ? "" : ", ", known);
  }
  fail<InvalidRequest>("the model has no prompt named \"{:.40}\"; it has {}", *name,
                       names.empty() ? "none" : names);
}

// The tokens of text that an input may keep.
size_t Retriever::room(std::optional<int> truncate, size_t special_tokens) const {
  if (!truncate) return std::numeric_limits<size_t>::max();
  const int context = plan_.memory.limits.context;
  const int tokens = *truncate == -1 ? context : std::min(*truncate, context);
  if (tokens <= static_cast<int>(special_tokens)) {
    fail<InvalidRequest>("cannot truncate to {} tokens; give {} or more, or -1 for the context",
                         tokens, special_tokens + 1);
  }
  return tokens - special_tokens;
}

void Retriever::check(TypedTokens& input, std::string_view kind, size_t index) const {
  const auto name = [&] { return str("{} {} (counting from 0)", kind, index); };
  const int context = plan_.memory.limits.context, vocabulary = plan_.model.vocabulary_size;
  if (input.tokens.empty()) fail<InvalidRequest>("{} is empty", name());
  if (std::ssize(input.tokens) > context) throw InputTooLong(name(), input.tokens.size(), context);
  for (const Token token : input.tokens) {
    if (token >= 0 && token < vocabulary) continue;
    fail<InvalidRequest>("{} has the token {}, which is outside the vocabulary of {}", name(),
                         token, vocabulary);
  }
  if (token_types_ == 1) input.types.clear();
  if (!input.types.empty() && std::ranges::max(input.types) >= token_types_) {
    fail("the tokenizer's pair template has a type past the model's {}", token_types_);
  }
}

// Takes the inputs' tokens, and returns a row for each.
std::vector<float> Retriever::run(std::span<TypedTokens> inputs, const AdapterChoice& chosen,
                                  const KeepWaiting& keep_waiting) {
  JobQueue jobs(loop_, requests_, keep_waiting);
  if (jobs.earlier_requests() >= max_requests_) {
    fail<Overloaded>("the queue is full, with {} requests waiting; try again later", max_requests_);
  }
  const int64_t floats = std::ssize(inputs) * plan_.model.output_width();
  const auto request = std::make_shared<CheckedRequest>(budget_);
  request->memory.spend(floats * int64_t{sizeof(float)} +
                        count_tokens(inputs) * int64_t{sizeof(Token)});
  std::vector<float> values;
  values.reserve(floats);
  while (!inputs.empty() || jobs.size() > 0) {
    while (!inputs.empty() && jobs.size() < kJobsInFlight)
      jobs.push(take_job(inputs, chosen, request));
    jobs.pop(values);
  }
  if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); })) {
    fail<ModelFailure>("the model's output is not finite; its weights may be damaged");
  }
  return values;
}

std::shared_ptr<Job> Retriever::take_job(std::span<TypedTokens>& inputs,
                                         const AdapterChoice& chosen,
                                         std::shared_ptr<CheckedRequest> request) const {
  auto job = std::make_shared<Job>(text_, std::move(request));
  const bool pools_first =
      config_.pooling == "cls" || (config_.pooling == "score" && !config_.judges);
  int choice = 0;
  for (int rows = 0; !inputs.empty() && rows < kStepsInJob * plan_.memory.chunk_rows; ++choice) {
    const auto tokens = static_cast<int>(inputs[0].tokens.size());
    SequenceSpec spec{.prompt = std::move(inputs[0].tokens),
                      .scope = chosen.scope,
                      .adapter = chosen.adapter,
                      .pooled_row = pools_first ? 0 : tokens - 1,
                      .types = std::move(inputs[0].types),
                      .is_leader = true};
    job->generations.emplace_back(*job, choice, std::move(spec));
    rows += tokens;
    inputs = inputs.subspan(1);
  }
  job->choices = choice;
  job->pooled.resize(job->generations.size() * plan_.model.output_width());
  return job;
}

}  // namespace lanner
