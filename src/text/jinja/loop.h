#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "text/jinja/value.h"

namespace lanner::jinja {

// The variable `loop`. Its condition is tested on each item as late as possible, as in Jinja,
// since the body may change what the condition reads.
class Loop final : public Object {
 public:
  struct Hooks {
    std::function<bool(const Value&)> keep;
    std::function<Value(const Value&)> recurse;
  };

  Loop(Value list, Hooks hooks, size_t depth);

  // The next item, or null at the end.
  const Value* advance();
  // Drops all that refers to the running loop, which this object may outlive.
  void close();

  Value attribute(std::string_view name) override;
  Value call(const Arguments& arguments) override;
  bool callable() const override { return true; }

 private:
  const Value* item(size_t index);
  size_t size();

  Value list_;
  Hooks hooks_;
  size_t depth_;
  std::vector<size_t> kept_;  // positions in the list, if there is a condition
  size_t tested_ = 0, begun_ = 0;
  std::shared_ptr<Value> last_changed_ = std::make_shared<Value>();
  Budget::Lease lease_;
};

}  // namespace lanner::jinja
