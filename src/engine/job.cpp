#include "engine/job.h"

#include <algorithm>

#include "base/error.h"

namespace lanner {

Generation::Generation(Job& owner, int choice, SequenceSpec wanted, Detokenizer detokenizer,
                       StopStrings stop_strings)
    : job(&owner),
      spec(std::move(wanted)),
      choice_(choice),
      detokenizer_(std::move(detokenizer)),
      stop_strings_(std::move(stop_strings)) {
  if (owner.grammar) matcher_.emplace(*owner.grammar);
}

TokenMask Generation::mask() {
  if (!matcher_) return {};
  mask_.resize(job->mask_words);
  matcher_->fill_mask(mask_);
  return mask_;
}

bool Generation::add_token(const OutputResult& output) {
  const Token token = output.token;
  const bool is_end = std::ranges::find(job->end_tokens, token) != job->end_tokens.end();
  if (matcher_ && !is_end && !matcher_->advance(token)) {
    fail<InvalidRequest>("no token can continue the output as the request's format demands");
  }
  job->mailbox.post({.kind = Event::Kind::OutputToken,
                     .choice = choice_,
                     .text = is_end ? std::string() : until_stop(text_of(token)),
                     .token = {.token = token, .logprob = output.logprob, .top = output.top}});
  if (is_end || stop_strings_.stopped()) {
    finish(FinishReason::Stop);
  } else if (sequence->generated() == sequence->spec.max_tokens) {
    finish(FinishReason::Length);
  } else {
    return false;
  }
  return true;
}

std::string Generation::text_of(Token token) {
  const bool is_markup = job->reply && job->text->reply_format.is_markup(token);
  if (job->text->tokenizer.is_special(token) && !is_markup) return {};
  return detokenizer_.push(token);
}

std::string Generation::until_stop(std::string text) {
  if (sequence->generated() < sequence->spec.min_tokens) return text;
  return stop_strings_.push(text);
}

void Generation::finish(FinishReason reason) {
  std::string rest;
  if (!stop_strings_.stopped()) rest = until_stop(detokenizer_.finish());
  if (!stop_strings_.stopped()) rest += stop_strings_.finish();
  if (!rest.empty()) {
    job->mailbox.post({.kind = Event::Kind::Text, .choice = choice_, .text = std::move(rest)});
  }
  job->mailbox.post({.kind = Event::Kind::Finish,
                     .choice = choice_,
                     .text = stop_strings_.matched().value_or(""),
                     .reason = stop_strings_.stopped() ? FinishReason::Stop : reason});
}

}  // namespace lanner
