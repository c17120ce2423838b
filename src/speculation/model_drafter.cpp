#include "speculation/model_drafter.h"

#include <algorithm>
#include <unordered_map>

namespace lanner {
namespace {

// The chance that a guess is right starts high, since only drafting measures it. For the same
// reason misses fade with each undrafted token, so a sequence tries again some hundred tokens
// later.
constexpr float kPriorChance = 0.8F, kFadePerToken = 0.98F;

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::unique_ptr<Executor> executor, const SchedulerOptions& options,
               Vocabularies vocabularies)
      : vocabularies_(vocabularies), scheduler_(options), executor_(std::move(executor)) {}

  void forecast(const Sequence& target, std::span<float> chances) override {
    Shadow& shadow = shadows_.try_emplace(&target, Shadow{.judged = target.known()}).first->second;
    judge(shadow, target);
    std::ranges::fill(chances, shadow.rate.chance(kPriorChance));
  }

  void draft(std::span<const DraftOrder> orders) override {
    for (auto& [target, shadow] : shadows_) pause(shadow, *target);
    int longest = 0;
    for (const auto& [target, tokens, is_copied] : orders) {
      follow(shadows_.at(target), *target, tokens);
      longest = std::max(longest, tokens);
    }
    run(longest);
    for (const auto& [target, tokens, is_copied] : orders) {
      Shadow& shadow = shadows_.at(target);
      const auto samples = std::span(shadow.sequence->tokens).subspan(target->known());
      const auto padding =
          std::ranges::find_if(samples, [&](Token token) { return token >= vocabularies_.target; });
      shadow.guesses.assign(samples.begin(), padding);
      target->draft = shadow.guesses;
    }
  }

  void forget(const Sequence& target) override {
    const auto entry = shadows_.extract(&target);
    if (entry && entry.mapped().sequence) scheduler_.remove(*entry.mapped().sequence);
  }

 private:
  // The draft model's copy of a sequence. It falls behind while no draft is ordered.
  struct Shadow {
    Sequence* sequence = nullptr;
    int judged = 0;              // the target's tokens that `rate` has seen
    std::vector<Token> guesses;  // at those that follow
    HitRate rate;
  };

  static void judge(Shadow& shadow, const Sequence& target) {
    for (; shadow.judged < target.known(); ++shadow.judged) {
      if (shadow.guesses.empty()) {
        shadow.rate.fade(kFadePerToken);
        continue;
      }
      const bool hit = shadow.guesses.front() == target.tokens[shadow.judged];
      shadow.rate.add(hit);
      shadow.guesses.erase(shadow.guesses.begin(),
                           hit ? shadow.guesses.begin() + 1 : shadow.guesses.end());
    }
  }

  // Stops a shadow from running. If it or its target was preempted, it is removed to make room.
  void pause(Shadow& shadow, const Sequence& target) {
    if (!shadow.sequence) return;
    shadow.sequence->horizon = 0;
    if (target.slot < 0 || shadow.sequence->slot < 0) {
      scheduler_.remove(*std::exchange(shadow.sequence, nullptr));
    }
  }

  void follow(Shadow& shadow, const Sequence& target, int guesses) {
    const int has = shadow.sequence ? shadow.sequence->prompt_tokens : 0;
    fresh_.assign(target.tokens.begin() + has, target.tokens.end());
    std::ranges::replace_if(fresh_, [&](Token token) { return token >= vocabularies_.draft; }, 0);
    if (shadow.sequence) {
      if (!fresh_.empty()) scheduler_.revise(*shadow.sequence, fresh_, guesses);
      shadow.sequence->horizon = kNoHorizon;
      return;
    }
    SequenceSpec spec{.prompt = fresh_,
                      .max_tokens = guesses,
                      .scope = target.spec.scope,
                      .resume_from = target.spec.resume_from,
                      .system_end = target.spec.system_end,
                      .provisional = true,
                      .sampling = target.spec.sampling,
                      .logit_bias = target.spec.logit_bias};
    // Its slots' penalty counts would be the model's own, since the two share their scratch.
    spec.sampling.repetition_penalty = 1;
    spec.sampling.presence_penalty = spec.sampling.frequency_penalty = 0;
    std::erase_if(spec.logit_bias,
                  [&](const auto& bias) { return bias.first >= vocabularies_.draft; });
    shadow.sequence = &scheduler_.add(std::move(spec), nullptr);
  }

  // A shadow that is far behind spends these steps on catching up, and guesses in a later round.
  void run(int steps) {
    for (bool in_flight = false;;) {
      const Step* step = steps > 0 ? scheduler_.plan() : nullptr;
      if (!step && !in_flight) return;
      if (step) {
        executor_->submit(*step);
        executor_->sample({});
        --steps;
      }
      if (in_flight) scheduler_.complete(executor_->wait());
      in_flight = step != nullptr;
    }
  }

  Vocabularies vocabularies_;
  Scheduler scheduler_;  // owns the steps that the executor reads, so it is destroyed last
  std::unique_ptr<Executor> executor_;
  std::unordered_map<const Sequence*, Shadow> shadows_;  // by their targets
  std::vector<Token> fresh_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(std::unique_ptr<Executor> executor,
                                            const SchedulerOptions& options,
                                            Vocabularies vocabularies) {
  return std::make_unique<ModelDrafter>(std::move(executor), options, vocabularies);
}

}  // namespace lanner
