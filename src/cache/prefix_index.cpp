#include "cache/prefix_index.h"

#include <algorithm>
#include <bit>
#include <random>

namespace lanner {

PrefixIndex::PrefixIndex(int page_tokens, int expected_prefixes)
    : page_tokens_(page_tokens),
      secret_(std::random_device()()),
      buckets_(std::bit_ceil(static_cast<size_t>(expected_prefixes)), kNoPrefix) {
  nodes_.reserve(expected_prefixes);
  tokens_.reserve(expected_prefixes * page_tokens_);
}

uint64_t PrefixIndex::hash_of(const Key& key) const {
  uint64_t hash = key.parent == kNoPrefix ? secret_ : nodes_[key.parent].hash;
  const auto add = [&](uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  };
  std::ranges::for_each(key.scope, add);
  for (const Token token : key.tokens) add(static_cast<uint32_t>(token));
  return hash;
}

PrefixId PrefixIndex::find(const Key& key) const {
  const uint64_t hash = hash_of(key);
  for (PrefixId id = buckets_[bucket_of(hash)]; id != kNoPrefix; id = nodes_[id].next_in_bucket) {
    const Node& node = nodes_[id];
    if (node.hash == hash && node.scope == key.scope && node.parent == key.parent &&
        std::equal(key.tokens.begin(), key.tokens.end(), &tokens_[id * page_tokens_])) {
      return id;
    }
  }
  return kNoPrefix;
}

PrefixId PrefixIndex::insert(const Key& key) {
  PrefixId id = find(key);
  if (id == kNoPrefix) {
    if (unused_.empty()) {
      id = static_cast<PrefixId>(nodes_.size());
      nodes_.emplace_back();
      tokens_.resize(tokens_.size() + page_tokens_);
    } else {
      id = unused_.back();
      unused_.pop_back();
    }
    const uint64_t hash = hash_of(key);
    PrefixId& first = buckets_[bucket_of(hash)];
    nodes_[id] = {.hash = hash, .scope = key.scope, .parent = key.parent, .next_in_bucket = first};
    first = id;
    std::ranges::copy(key.tokens, &tokens_[id * page_tokens_]);
    if (key.parent != kNoPrefix) hold(key.parent);
  }
  hold(id);
  return id;
}

void PrefixIndex::release(PrefixId prefix) {
  for (PrefixId id = prefix; id != kNoPrefix && --nodes_[id].holders == 0; id = nodes_[id].parent) {
    PrefixId* link = &buckets_[bucket_of(nodes_[id].hash)];
    while (*link != id) link = &nodes_[*link].next_in_bucket;
    *link = nodes_[id].next_in_bucket;
    unused_.push_back(id);
  }
}

}  // namespace lanner
