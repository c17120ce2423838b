#include "cache/paged_cache.h"

#include <gtest/gtest.h>

#include <numeric>

namespace lanner {
namespace {

constexpr int kPage = 4;

std::vector<Token> counting(Token first, int count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::vector<Token> joined(std::vector<Token> start, const std::vector<Token>& rest) {
  start.insert(start.end(), rest.begin(), rest.end());
  return start;
}

// Runs a sequence to its end a token at a time, and returns how many tokens it found cached.
int run(PagedCache& cache, std::span<const Token> tokens, PageTable table = {}) {
  const int found = cache.open(table, cache.match(table, tokens));
  for (int end = found + 1; end <= std::ssize(tokens); ++end) {
    EXPECT_TRUE(cache.grow(table, end));
    cache.publish(table, tokens.first(end));
    cache.slide(table, end);
  }
  cache.close(table);
  return found;
}

size_t findable(const PagedCache& cache, const std::vector<Token>& tokens) {
  return cache.match({}, tokens).size() * kPage;
}

TEST(PagedCache, FindsWholePagesOfTheSamePrefixOnly) {
  PagedCache cache({kPage, {{0, 16}}});
  run(cache, counting(0, 14));
  EXPECT_EQ(findable(cache, counting(0, 20)), 12);
  EXPECT_EQ(findable(cache, joined(counting(0, 7), counting(50, 9))), 4);
  EXPECT_EQ(findable(cache, counting(4, 8)), 0) << "the same tokens, after another prefix";
  EXPECT_TRUE(cache.match({.scope = {0, 0, 0, 1}}, counting(0, 12)).empty()) << "another scope";
}

TEST(PagedCache, ReusesTheEndOfTheLeastRecentlyUsedSequenceFirst) {
  PagedCache cache({kPage, {{0, 6}}});
  run(cache, counting(100, 12));
  run(cache, counting(200, 12));
  EXPECT_EQ(run(cache, counting(100, 12)), 12);
  run(cache, counting(300, 8));
  EXPECT_EQ(findable(cache, counting(100, 12)), 12);
  EXPECT_EQ(findable(cache, counting(200, 12)), 4);
  EXPECT_EQ(cache.known_prefixes(), 6);
}

TEST(PagedCache, PagesBehindAWindowAreReleasedAndStillFound) {
  PagedCache cache({kPage, {{0, 16}, {8, 16}}});
  const std::vector<Token> tokens = counting(0, 40);
  PageTable table;
  cache.open(table, {});
  ASSERT_TRUE(cache.grow(table, 40));
  cache.publish(table, tokens);
  cache.slide(table, 40);
  EXPECT_EQ(cache.pool(0).available(), 6);
  EXPECT_EQ(cache.pool(1).available(), 13);
  EXPECT_EQ(findable(cache, counting(0, 12)), 12);
}

TEST(PagedCache, TheWindowAtTheResumePointOutlivesALongReply) {
  const std::vector<Token> messages = counting(0, 22);
  for (const int resume_from : {0, 22}) {
    PagedCache cache({kPage, {{0, 32}, {8, 8}}});
    run(cache, joined(messages, counting(100, 64)), {.resume_from = resume_from});
    EXPECT_EQ(findable(cache, joined(messages, counting(200, 9))), resume_from / kPage * kPage);
  }
}

TEST(PagedCache, AModelWithOnlyWindowsIsFoundAfterItsStartIsGone) {
  PagedCache cache({kPage, {{8, 5}}});
  run(cache, counting(0, 64));
  EXPECT_EQ(findable(cache, counting(0, 70)), 64);
  EXPECT_EQ(findable(cache, counting(0, 32)), 0);
  run(cache, counting(100, 20));
  EXPECT_EQ(cache.known_prefixes(), 5) << "the first chain goes with its last page";
}

TEST(PagedCache, AFailedGrowthChangesNothing) {
  PagedCache cache({kPage, {{0, 8}, {8, 2}}});
  PageTable table;
  cache.open(table, {});
  EXPECT_FALSE(cache.grow(table, 12));
  EXPECT_EQ(cache.usage(), 0);
}

TEST(PagedCache, FreePagesAreReusedBeforeNewOnesAreTouched) {
  PagedCache cache({kPage, {{0, 100}}});
  for (int i = 0; i < 10; ++i) run(cache, counting(0, 11));
  EXPECT_EQ(cache.pool(0).touched(), 3);

  PagedCache evicting({.page_tokens = kPage, .groups = {{0, 100}}, .evict_first = true});
  for (int i = 0; i < 10; ++i) run(evicting, counting(100 * i, 11));
  EXPECT_EQ(evicting.pool(0).touched(), 3);
}

}  // namespace
}  // namespace lanner
