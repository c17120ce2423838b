#include "engine/stored/prefix_keeper.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <set>
#include <tuple>

#include "base/sizes.h"

namespace lanner {
namespace {

// What is copied beside one step, which on a GPU takes about a millisecond.
constexpr int64_t kSavedBytesOfAStep = 32 << 20;
// Past this the oldest are given up: the store is not keeping up with them.
constexpr size_t kMaxUnsavedSequences = 4096;
constexpr int kMaxReadingThreads = 8;
constexpr int64_t kBytesOfAReadingThread = 16 << 20;

Digest key_of(std::span<const Digest> chain, const PagePlace& place) {
  return digest_of(
      {std::as_bytes(std::span(chain[place.index])), std::as_bytes(std::span(&place.pool, 1))});
}

// Each is a pool and a page.
std::set<std::pair<int, PageId>> pages_written_by(const Step& step, int page_tokens) {
  std::set<std::pair<int, PageId>> written;
  const auto groups = static_cast<int>(step.pages.size());
  for (const StepSequence& sequence : step.sequences) {
    // Only whole pages are kept.
    const int end = (sequence.position + sequence.rows) / page_tokens;
    for (int index = sequence.position / page_tokens; index < end; ++index) {
      for (int g = 0; g < groups; ++g)
        written.emplace(g, step.pages[g][sequence.first_page + index]);
    }
  }
  for (const int32_t slot : step.saves) {
    if (slot != kNoState) written.emplace(groups, slot);
  }
  return written;
}

}  // namespace

PrefixKeeper::PrefixKeeper(std::shared_ptr<PageStore> store, const Digest& fingerprint,
                           PageCopier& copier, CacheShape shape, std::vector<int64_t> page_bytes)
    : store_(std::move(store)),
      fingerprint_(fingerprint),
      copier_(copier),
      shape_(std::move(shape)),
      page_bytes_(std::move(page_bytes)),
      unsaved_pages_(page_bytes_.size()) {}

std::vector<Digest> PrefixKeeper::chain_of(const PageTable& table,
                                           std::span<const Token> tokens) const {
  std::vector<Digest> chain;
  for (int end = shape_.page_tokens; end <= std::ssize(tokens); end += shape_.page_tokens) {
    chain.push_back(
        digest_of({std::as_bytes(std::span(chain.empty() ? fingerprint_ : chain.back())),
                   std::as_bytes(std::span(table.scope_before(end))),
                   std::as_bytes(tokens.first(end).last(shape_.page_tokens))}));
  }
  return chain;
}

StoredPrefix PrefixKeeper::fetch(const SequenceSpec& spec) const {
  if (spec.prompt_top_logprobs >= 0) return {};  // every row must run, for its logits
  PageTable table{.scope = spec.scope};
  for (const PromptSpan& span : spec.spans) table.later_scopes.push_back({span.first, span.scope});
  const std::vector<Digest> chain =
      chain_of(table, std::span(spec.prompt).first(spec.prompt.size() - 1));

  // It must all be in memory at once, so it ends where the pages would fill the store.
  const auto groups = static_cast<int>(shape_.groups.size());
  StoredPrefix prefix;
  std::vector<int> last_gap(groups, -1);
  int64_t bytes = 0;
  for (int index = 0; index < std::ssize(chain); ++index) {
    bool is_whole = shape_.state_slots == 0 || store_->has(key_of(chain, {groups, index}));
    int64_t needed_bytes = page_bytes_[groups];
    for (int g = 0; g < groups; ++g) {
      if (!store_->has(key_of(chain, {g, index}))) last_gap[g] = index;
      const int first = first_visible_page(shape_.groups[g].window,
                                           (index + 1) * shape_.page_tokens, shape_.page_tokens);
      is_whole &= last_gap[g] < first;
      needed_bytes += (index + 1 - first) * page_bytes_[g];
    }
    if (is_whole && needed_bytes <= store_->host_bytes())
      prefix.pages = index + 1, bytes = needed_bytes;
  }

  prefix.places = needed_places(shape_, prefix.pages);
  prefix.contents.resize(prefix.places.size());
  const auto threads = static_cast<size_t>(
      std::clamp<int64_t>(bytes / kBytesOfAReadingThread, 1, kMaxReadingThreads));
  const auto read_share = [&](size_t first) {
    for (size_t i = first; i < prefix.places.size(); i += threads) {
      prefix.contents[i] =
          store_->find(key_of(chain, prefix.places[i]), page_bytes_[prefix.places[i].pool]);
    }
  };
  {
    std::vector<std::future<void>> others;
    for (size_t first = 1; first < threads; ++first)
      others.push_back(std::async(read_share, first));
    read_share(0);
    for (std::future<void>& other : others) other.get();
  }
  // One that was damaged makes it all a miss. It is then computed, and stored again.
  return std::ranges::count(prefix.contents, nullptr) == 0 ? prefix : StoredPrefix{};
}

void PrefixKeeper::restore(Scheduler& scheduler, const Sequence& sequence,
                           const StoredPrefix& prefix) {
  while (is_urgent(scheduler.cache(), prefix.pages) && save_some(scheduler.cache(), nullptr)) {
  }
  scheduler.adopt(sequence, prefix.pages, prefix.places, [&](std::span<const PageId> pages) {
    std::vector<PageCopy> copies;
    for (size_t i = 0; i < pages.size(); ++i) {
      if (pages[i] != kAbsentPage)
        copies.push_back({prefix.places[i].pool, pages[i], *prefix.contents[i]});
    }
    copier_.copy_pages(CopyTo::Device, copies);
  });
}

void PrefixKeeper::note_end(const Sequence& sequence, const PagedCache& cache) {
  const std::vector<PrefixId>& prefixes = sequence.table.prefixes;
  if (sequence.failed || prefixes.empty()) return;
  const int page_tokens = shape_.page_tokens, groups = static_cast<int>(shape_.groups.size());
  auto pages = static_cast<int>(prefixes.size());
  while (cache.is_recurrent() && pages > 0 &&
         cache.page_of(groups, prefixes[pages - 1]) == kAbsentPage)
    --pages;

  Unsaved unsaved{
      .table = {.scope = sequence.table.scope, .later_scopes = sequence.table.later_scopes},
      .tokens = {sequence.tokens.begin(),
                 sequence.tokens.begin() + ptrdiff_t{pages} * page_tokens}};
  unsaved.chain = chain_of(unsaved.table, unsaved.tokens);
  // A later prompt is likely to go on from one of these, and needs the windows and the state there.
  for (const int end :
       {pages, (sequence.prompt_tokens - 1) / page_tokens, sequence.spec.resume_from / page_tokens,
        sequence.spec.system_end / page_tokens}) {
    if (end <= pages)
      std::ranges::copy(needed_places(shape_, end), std::back_inserter(unsaved.places));
  }
  const auto order = [&](const PagePlace& place) {
    const bool keeps_all = place.pool < groups && shape_.groups[place.pool].window == 0;
    return std::tuple(keeps_all, -place.index, place.pool);
  };
  std::ranges::sort(unsaved.places, {}, order);
  unsaved.places.erase(std::ranges::unique(unsaved.places, {}, order).begin(),
                       unsaved.places.end());
  for (const PagePlace& place : unsaved.places) {
    if (!store_->has(key_of(unsaved.chain, place))) unsaved.left.push_back(place);
  }
  for (const PagePlace& place : unsaved_.emplace_back(std::move(unsaved)).left)
    ++unsaved_pages_[place.pool];
  while (unsaved_.size() > kMaxUnsavedSequences) pass_next();
}

// Pages are reused in about the order of their release, so the unsaved ones come last.
bool PrefixKeeper::is_urgent(const PagedCache& cache, int pages_ahead) const {
  for (size_t g = 0; g < cache.groups(); ++g) {
    if (unsaved_pages_[g] > 0 && cache.pool(g).available() - unsaved_pages_[g] < pages_ahead)
      return true;
  }
  return unsaved_pages_.back() > 0 &&
         cache.state_pool().available() - unsaved_pages_.back() < pages_ahead;
}

void PrefixKeeper::save_beside_steps(const Scheduler& scheduler, const Step* in_flight) {
  const int pages_ahead =
      ceil_div(scheduler.limits().rows, shape_.page_tokens) + scheduler.running();
  while (save_some(scheduler.cache(), in_flight) && is_urgent(scheduler.cache(), pages_ahead)) {
  }
}

bool PrefixKeeper::save_while_idle(const Scheduler& scheduler) {
  if (unsaved_.empty()) return false;
  if (!save_some(scheduler.cache(), nullptr) && !store_->wait_for_disk()) pass_next();
  return true;
}

// Goes on to the next page, or else to the next sequence.
void PrefixKeeper::pass_next() {
  Unsaved& first = unsaved_.front();
  if (!first.left.empty()) {
    --unsaved_pages_[first.left.front().pool];
    return first.left.pop_front();
  }
  // The start of a prefix is worth more than its end, so it should be the last to go.
  for (const PagePlace& place : first.places) store_->touch(key_of(first.chain, place));
  unsaved_.pop_front();
}

// Copies some of the first sequence's pages, or else is done with it. False if it can do neither
// now.
bool PrefixKeeper::save_some(const PagedCache& cache, const Step* in_flight) {
  if (unsaved_.empty()) return false;
  const Unsaved& first = unsaved_.front();
  const size_t were_left = first.left.size();
  std::set<std::pair<int, PageId>> written;
  if (in_flight) written = pages_written_by(*in_flight, shape_.page_tokens);
  const std::vector<PrefixId> prefixes = cache.known_start(first.table, first.tokens);
  std::vector<PageCopy> copies;
  std::vector<std::pair<Digest, StoredPage>> saved;
  for (int64_t bytes = 0; !first.left.empty() && bytes < kSavedBytesOfAStep; pass_next()) {
    const auto [pool, index] = first.left.front();
    const Digest key = key_of(first.chain, {pool, index});
    const PageId page =
        index < std::ssize(prefixes) ? cache.page_of(pool, prefixes[index]) : kAbsentPage;
    if (page == kAbsentPage || store_->has(key)) continue;
    StoredPage copy =
        written.contains({pool, page}) ? nullptr : store_->allocate(page_bytes_[pool]);
    if (!copy) break;
    bytes += std::ssize(*copy);
    copies.push_back({pool, page, *copy});
    saved.emplace_back(key, std::move(copy));
  }
  if (!copies.empty()) copier_.copy_pages(CopyTo::Host, copies);
  for (auto& [key, page] : saved) store_->add(key, std::move(page));
  if (!first.left.empty()) return first.left.size() < were_left;
  pass_next();
  return true;
}

}  // namespace lanner
