#include "engine/run/job_maker.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "base/option_name.h"
#include "base/progress.h"
#include "engine/images/image_prompt.h"
#include "engine/request_bounds.h"
#include "engine/run/prompt_length.h"
#include "program/noise.h"
#include "text/chat/request_field.h"

namespace lanner {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
// Under this, dividing by the temperature could overflow, and the choice is greedy anyway.
constexpr float kMinTemperature = 1e-5F;

// A field's own name is given in the caller's spelling, and a phrase about a field as it is.
std::string spelled(std::string_view field) {
  return field.find(' ') == field.npos ? field_name(field) : std::string(field);
}

template <class T>
struct Range {
  std::string_view field;
  T least, most;

  bool has(T value) const { return value >= least && value <= most; }

  T check(T value) const {
    if (has(value)) return value;
    fail<InvalidRequest>("{} is {}, and must be from {} to {}", spelled(field), value, least, most);
  }

  // A model's own default that is out of range is not the request's fault.
  T pick(std::optional<T> given, std::optional<T> recommended, T neutral) const {
    if (given) return check(*given);
    return recommended && has(*recommended) ? *recommended : neutral;
  }
};

Range<float> range_of(std::string_view field, Bounds bounds) {
  return {field, static_cast<float>(bounds.least), static_cast<float>(bounds.most)};
}

// Estimates of a request's memory, with the reply that a front end builds from its events.
constexpr int64_t kSequenceBytes = 2048;
constexpr int64_t kPromptTokenBytes = 12;   // in each sequence, whose list of tokens doubles
constexpr int64_t kStopStringByteCost = 5;  // the text, and its table
constexpr int64_t kOutputTokenBytes = 256, kLogprobBytes = 256;
// Most answers end long before max_tokens, so only their start is reserved and the rest is counted
// as it comes. A lone sequence reserves less, because a library's caller may queue thousands.
constexpr int64_t kReservedTokens = 1024, kReservedBytesOfOne = kReservedTokens * kOutputTokenBytes;

int64_t token_bytes(std::optional<int> top_logprobs) {
  return kOutputTokenBytes + (top_logprobs ? (1 + *top_logprobs) * kLogprobBytes : 0);
}

constexpr int kMaxInt = std::numeric_limits<int>::max();

uint64_t random_seed() {
  thread_local std::mt19937_64 generator(uint64_t{std::random_device()()} << 32 |
                                         std::random_device()());
  return generator();
}

std::vector<Token> within_vocabulary(std::vector<Token> tokens, int vocabulary_size) {
  std::erase_if(tokens, [&](Token token) { return token < 0 || token >= vocabulary_size; });
  return tokens;
}

}  // namespace

JobMaker::JobMaker(const ModelText& text, const AdapterSet& adapters, int vocabulary_size,
                   const Limits& limits, MemoryBudget& budget, const TilerOptions& images)
    : text_(text),
      adapters_(adapters),
      vocabulary_size_(vocabulary_size),
      limits_(limits),
      budget_(budget),
      tiler_(text.tower, images),
      eos_tokens_(within_vocabulary(text.defaults.eos_tokens, vocabulary_size)),
      suppressed_tokens_(within_vocabulary(text.defaults.suppress_tokens, vocabulary_size)),
      grammar_vocabulary_(text.tokenizer, vocabulary_size, eos_tokens_),
      unsuppressed_(grammar_vocabulary_.mask_words(), ~0U) {
  for (const Token token : suppressed_tokens_) unsuppressed_[token / 32] &= ~(1U << token % 32);
}

std::vector<std::shared_ptr<Job>> JobMaker::make(Request request,
                                                 std::vector<std::vector<Token>> prompts) {
  check(request);
  if (prompts.empty()) prompts.push_back(std::move(request.prompt));
  const auto checked = std::make_shared<CheckedRequest>(budget_);
  std::vector<std::shared_ptr<Job>> jobs;
  std::vector<PromptMarks> marks;
  for (std::vector<Token>& prompt : prompts) {
    jobs.push_back(std::make_shared<Job>(text_, checked));
    jobs.back()->prompt = std::move(prompt);
    marks.push_back(set_prompt(*jobs.back(), request));
  }
  if (request.constraint) {
    // A grammar says where the output ends, and may allow nothing but the end token there.
    request.ignore_eos = false;
    request.min_tokens = 0;
  }
  checked->end_tokens = request.stop_tokens;
  if (!request.ignore_eos) std::ranges::copy(eos_tokens_, std::back_inserter(checked->end_tokens));
  checked->reasoning_budget = request.reasoning_budget;
  checked->starts_text =
      request.chat && !RequestField(*request.chat)["continue_final_message"].flag(false);
  checked->mask_words = grammar_vocabulary_.mask_words();
  checked->token_bytes = token_bytes(request.logprobs);

  SequenceSpec spec = make_spec(request, *checked);
  spec.max_tokens = reserve_memory(jobs, request, spec);
  checked->stop_strings = StopStrings(std::move(request.stop));
  if (request.constraint) {
    checked->grammar.emplace(*request.constraint, grammar_vocabulary_,
                             std::min<size_t>(kMaxGrammarBytes, budget_.most_for_one()));
    checked->constraint.emplace(*checked->grammar, checked->mask_words, checked->allowed);
    checked->count_grammar_bytes();
  }
  checked->images = tiler_.tile(request.images, spec.scope, checked->memory);
  for (size_t i = 0; i < jobs.size(); ++i) {
    spec.spans = std::move(marks[i].spans);
    set_scopes(spec.spans, spec.scope, checked->images);
    spec.resume_from = marks[i].resume_from;
    spec.system_end = marks[i].system_end;
    add_choices(*jobs[i], request, spec);
  }
  return jobs;
}

// Returns the most tokens that a choice may sample. It comes before anything is copied for each
// sequence, so that a request that is too large costs nothing.
int JobMaker::reserve_memory(std::span<const std::shared_ptr<Job>> jobs, const Request& request,
                             const SequenceSpec& spec) const {
  CheckedRequest& checked = *jobs.front()->request;
  const int64_t sequences = std::ssize(jobs) * request.choices;
  int64_t fixed_bytes = 0, prompt_tokens = 0, room = 0, longest_stop = 0;
  for (const std::string& stop : request.stop) {
    fixed_bytes += std::ssize(stop) * kStopStringByteCost;
    longest_stop = std::max<int64_t>(longest_stop, std::ssize(stop));
  }
  for (const std::shared_ptr<Job>& job : jobs) {
    prompt_tokens += std::ssize(job->prompt);
    room = std::max<int64_t>(room, limits_.context - std::ssize(job->prompt));
  }
  const size_t biases = spec.logit_bias.size() + spec.early_logit_bias.size();
  const size_t mask_words = request.constraint ? checked.mask_words : 0;
  const auto tables_bytes =
      static_cast<int64_t>(biases * sizeof(spec.logit_bias[0]) + mask_words * sizeof(uint32_t));
  // A choice holds back as much text as its longest stop string, in a string that doubles.
  fixed_bytes += sequences * (kSequenceBytes + tables_bytes + 2 * longest_stop);
  const int64_t scored_bytes = request.prompt_logprobs ? token_bytes(request.prompt_logprobs) : 0;
  fixed_bytes += prompt_tokens * request.choices * (kPromptTokenBytes + scored_bytes);

  const int64_t step_bytes = sequences * checked.token_bytes;
  const int64_t affordable = (budget_.most_for_one() - fixed_bytes) / step_bytes;
  const int64_t tokens =
      std::min(room, request.max_tokens ? *request.max_tokens : std::max<int64_t>(affordable, 1));
  if (const int64_t bytes = fixed_bytes + tokens * step_bytes; bytes > budget_.most_for_one()) {
    fail<InvalidRequest>(
        "the request could take {} of memory, and one request may have {}; ask for fewer prompts, "
        "choices (n), max_tokens or logprobs",
        format_bytes(bytes), format_bytes(budget_.most_for_one()));
  }
  const int64_t first_bytes = std::min(tokens, kReservedTokens) * step_bytes;
  checked.memory.reserve(
      fixed_bytes + (sequences > 1 ? first_bytes : std::min(first_bytes, kReservedBytesOfOne)));
  checked.memory.spend(fixed_bytes);
  return static_cast<int>(tokens);
}

void JobMaker::add_choices(Job& job, const Request& request, SequenceSpec spec) {
  job.choices = request.choices;
  if (request.prompt_logits) job.horizon = job.rows_ahead = 2 * limits_.outputs;
  spec.prompt = job.prompt;
  spec.max_tokens =
      std::min(spec.max_tokens, limits_.context - static_cast<int>(job.prompt.size()));
  if (request.choices > 1) spec.shared_prompt = ++shared_prompts_;
  const uint64_t seed = mix_bits(request.sampling.seed ? *request.sampling.seed : random_seed());
  job.generations.reserve(request.choices);
  for (int choice = 0; choice < request.choices; ++choice) {
    spec.sampling.seed = seed + mix_bits(choice);
    spec.is_leader = choice == 0;
    if (choice > 0) spec.prompt_top_logprobs = -1;
    job.generations.emplace_back(job, choice, spec);
  }
}

void JobMaker::check(const Request& request) const {
  Range{"n", 1, kMaxChoices}.check(request.choices);
  const int max_tokens = Range{"max_tokens", 0, kMaxInt}.pick(request.max_tokens, {}, kMaxInt);
  Range{field_name("min_tokens"), 0, max_tokens}.check(request.min_tokens);
  Range{"the reasoning budget", 0, kMaxInt}.check(request.reasoning_budget.value_or(0));
  Range{"logprobs", 0, kMaxTopLogprobs}.check(request.logprobs.value_or(0));
  Range{"prompt_logprobs", 0, kMaxTopLogprobs}.check(request.prompt_logprobs.value_or(0));
  if (request.prompt_logits && !request.prompt_logprobs) {
    fail<InvalidRequest>("prompt_logits needs prompt_logprobs");
  }
  Range<size_t>{"the number of stop strings", 0, kMaxStopStrings}.check(request.stop.size());
  for (const std::string& stop : request.stop) {
    Range<size_t>{"the length of a stop string", 0, kMaxStopStringBytes}.check(stop.size());
  }
  Range<size_t>{"the number of stop tokens", 0, kMaxStopTokens}.check(request.stop_tokens.size());
  check_tokens(request.stop_tokens, "stop_token_ids");
  const auto& biases = request.sampling.logit_bias;
  Range<size_t>{"the size of logit_bias", 0, kMaxLogitBiases}.check(biases.size());
  for (const auto& [token, bias] : biases) {
    check_tokens({&token, 1}, field_name("logit_bias"));
    if (bias != kNever) range_of("a value of logit_bias", kLogitBiasBounds).check(bias);
  }
}

void JobMaker::check_tokens(std::span<const Token> tokens, std::string_view field) const {
  for (const Token token : tokens) {
    if (token >= 0 && token < vocabulary_size_) continue;
    fail<InvalidRequest>("{} has the token {}, which is outside the vocabulary of {}",
                         spelled(field), token, vocabulary_size_);
  }
}

// Returns where later prompts are likely to part from this one. A chat's reply and constraint
// follow from its prompt, so those are set too.
JobMaker::PromptMarks JobMaker::set_prompt(Job& job, Request& request) const {
  size_t uncertain_tokens = 1, system_tokens = 0;
  ImagePrompt prompt;
  const std::vector<ImageFile>& images = request.images;
  if (request.chat) {
    const ChatPrompt rendered = text_.chat_template.render(*request.chat);
    const std::string_view text = rendered.text.text;
    if (images.empty()) {
      prompt.tokens = encode_prompt(text_.tokenizer, text, limits_.context,
                                    {.from_request = rendered.text.from_request});
    } else {
      prompt = expand_images(text_, rendered.text, images, limits_.context);
    }
    job.prompt = std::move(prompt.tokens);
    uncertain_tokens = text_.tokenizer.encode(text.substr(rendered.messages_end)).size();
    if (limits_.state_slots > 0) {
      const auto system = text_.tokenizer.encode(text.substr(0, rendered.system_end));
      system_tokens = std::ranges::mismatch(system, job.prompt).in1 - system.begin();
    }
    job.reply = text_.reply_format.plan(*request.chat, text, request.constraint);
    request.constraint = job.reply->constraint();
  } else if (!images.empty()) {
    prompt = expand_images(text_, job.prompt, images, limits_.context);
    job.prompt = std::move(prompt.tokens);
  }
  if (request.prompt_logprobs && std::ranges::any_of(prompt.spans, &PromptSpan::is_whole)) {
    fail<InvalidRequest>("this model cannot give {} for a prompt with images",
                         field_name("prompt_logprobs"));
  }
  if (job.prompt.empty()) fail<InvalidRequest>("the prompt is empty");
  const int most = request.max_tokens == 0 ? limits_.context : limits_.context - 1;
  if (std::ssize(job.prompt) > most) throw PromptTooLong(job.prompt.size(), most, limits_.context);
  check_tokens(job.prompt, "the prompt");
  return {static_cast<int>(job.prompt.size() - std::min(uncertain_tokens, job.prompt.size())),
          static_cast<int>(system_tokens), std::move(prompt.spans)};
}

Sampling JobMaker::resolve(const SamplingOptions& options) const {
  const GenerationDefaults& model = text_.defaults;
  Sampling sampling{
      .temperature = range_of("temperature", kTemperatureBounds)
                         .pick(options.temperature, model.temperature, 1),
      .top_k = Range{"top_k", -1, kMaxInt}.pick(options.top_k, model.top_k, 0),
      .top_p = range_of("top_p", kProbabilityBounds).pick(options.top_p, model.top_p, 1),
      .min_p = range_of("min_p", kProbabilityBounds).pick(options.min_p, model.min_p, 0),
      .repetition_penalty = range_of("repetition_penalty", kRepetitionPenaltyBounds)
                                .pick(options.repetition_penalty, model.repetition_penalty, 1),
      .presence_penalty =
          range_of("presence_penalty", kCountPenaltyBounds).check(options.presence_penalty),
      .frequency_penalty =
          range_of("frequency_penalty", kCountPenaltyBounds).check(options.frequency_penalty)};
  if (sampling.top_k < 0 || sampling.top_k >= vocabulary_size_) sampling.top_k = 0;
  if (sampling.temperature < kMinTemperature || sampling.top_p == 0) sampling.temperature = 0;
  return sampling;
}

// What all the request's sequences have in common.
SequenceSpec JobMaker::make_spec(const Request& request, CheckedRequest& checked) const {
  const AdapterChoice choice = adapters_.choose(request);
  SequenceSpec spec{.scope = choice.scope,
                    .adapter = choice.adapter,
                    .sampling = resolve(request.sampling),
                    .min_tokens = request.min_tokens,
                    .top_logprobs = request.logprobs.value_or(-1),
                    .prompt_top_logprobs = request.prompt_logprobs.value_or(-1),
                    .prompt_logits = request.prompt_logits};
  std::map<Token, float> biases;
  for (const auto& [token, bias] : request.sampling.logit_bias) biases[token] = bias;
  // A bias is the cheaper way to ban the model's suppressed tokens, and a draft model sees it too.
  const size_t early_bans = spec.min_tokens > 0 ? checked.end_tokens.size() : 0;
  if (biases.size() + early_bans + suppressed_tokens_.size() <= kMaxLogitBiases) {
    for (const Token token : suppressed_tokens_) biases[token] = kNever;
  } else if (!suppressed_tokens_.empty()) {
    checked.allowed = unsuppressed_;
  }
  spec.logit_bias.assign(biases.begin(), biases.end());
  if (spec.min_tokens > 0) {
    for (const Token token : checked.end_tokens) biases[token] = kNever;
    Range<size_t>{"the size of logit_bias, with the end tokens that min_tokens bans,", 0,
                  kMaxLogitBiases}
        .check(biases.size());
    spec.early_logit_bias.assign(biases.begin(), biases.end());
  }
  return spec;
}

}  // namespace lanner
