#include "text/jinja/loop.h"

#include "text/jinja/operators.h"

namespace lanner::jinja {

Loop::Loop(Value list, Hooks hooks, size_t depth)
    : list_(std::move(list)), hooks_(std::move(hooks)), depth_(depth) {
  lease_.grow(sizeof(Loop) + (hooks_.keep ? list_.items().size() * sizeof(size_t) : 0));
}

const Value* Loop::advance() { return item(begun_++); }

void Loop::close() {
  hooks_ = {};
  last_changed_.reset();
}

const Value* Loop::item(size_t index) {
  const std::vector<Value>& items = list_.items();
  if (!hooks_.keep) return index < items.size() ? &items[index] : nullptr;
  while (kept_.size() <= index && tested_ < items.size()) {
    const size_t position = tested_++;
    if (hooks_.keep(items[position])) kept_.push_back(position);
  }
  return index < kept_.size() ? &items[kept_[index]] : nullptr;
}

size_t Loop::size() {
  item(SIZE_MAX);
  return hooks_.keep ? kept_.size() : list_.items().size();
}

Value Loop::attribute(std::string_view name) {
  const size_t index = begun_ - 1;
  if (name == "index0") return index;
  if (name == "index") return begun_;
  if (name == "first") return index == 0;
  if (name == "last") return item(begun_) == nullptr;
  if (name == "length") return size();
  if (name == "revindex") return size() - index;
  if (name == "revindex0") return size() - begun_;
  if (name == "depth") return depth_ + 1;
  if (name == "depth0") return depth_;
  if (name == "previtem" || name == "nextitem") {
    const Value* neighbour = name == "nextitem" ? item(begun_) : index ? item(index - 1) : nullptr;
    return neighbour ? *neighbour : Value();
  }
  if (name == "cycle") {
    return Value::function([index](const Arguments& arguments) {
      return arguments.require(index % std::max<size_t>(1, arguments.positional.size()), "item");
    });
  }
  if (name != "changed") return {};
  return Value::function([weak = std::weak_ptr(last_changed_)](const Arguments& arguments) {
    const Value now = arguments.positional;
    const auto last = weak.lock();
    return Value(!last || !equal(std::exchange(*last, now), now));
  });
}

Value Loop::call(const Arguments& arguments) {
  if (!hooks_.recurse) fail<TemplateError>("the loop is not marked 'recursive'");
  return hooks_.recurse(arguments.require(0, "iterable"));
}

}  // namespace lanner::jinja
