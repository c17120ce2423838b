#include "text/jinja/value.h"

#include <algorithm>

#include "base/json.h"
#include "text/jinja/operators.h"

namespace lanner::jinja {
namespace {

template <class T>
struct Box {
  T contents;
  Budget::Lease lease;
};

template <class T>
std::shared_ptr<T> box(T contents, size_t more_bytes = 0) {
  auto made = std::make_shared<Box<T>>(std::move(contents));
  made->lease.grow(sizeof(Box<T>) + more_bytes);
  T* inside = &made->contents;
  return {std::move(made), inside};
}

class Function final : public Object {
 public:
  explicit Function(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {
    lease_.grow(2 * sizeof(Function));
  }
  Value call(const Arguments& arguments) override { return body_(arguments); }
  bool callable() const override { return true; }

 private:
  std::function<Value(const Arguments&)> body_;
  Budget::Lease lease_;
};

}  // namespace

Value::Value(size_t integer)
    : type_(integer > INT64_MAX ? Type::Unsigned : Type::Int),
      integer_(static_cast<int64_t>(integer)) {}

Value::Value(Text text, Type type) : type_(type), shared_(box(std::move(text))) {}

Value::Value(std::vector<Value> items, Type type) : type_(type) {
  for (const Value& item : items) contain(item);
  const size_t bytes = items.capacity() * sizeof(Value);
  shared_ = box(std::move(items), bytes);
}

Value::Value(Dict dict) : type_(Type::Dict) {
  for (const auto& [key, value] : dict.entries()) {
    contain(key);
    contain(value);
  }
  shared_ = box(std::move(dict));
}

Value::Value(std::shared_ptr<Object> object, const Value& held)
    : type_(Type::Object), shared_(std::move(object)) {
  contain(held);
}

// Destructors recurse as deep as values nest.
void Value::contain(const Value& part) {
  Budget::spend();
  nesting_ = std::max(nesting_, part.nesting_ + 1);
  if (nesting_ > kMaxNesting) {
    fail<TemplateError>("a value is nested more than {} levels deep", kMaxNesting);
  }
}

Value Value::none() {
  Value value;
  value.type_ = Type::None;
  return value;
}

Value Value::undefined(const char* name) {
  Value value;
  value.name_ = name;
  return value;
}

Value Value::function(std::function<Value(const Arguments&)> body) {
  return closure(std::move(body), {});
}

Value Value::closure(std::function<Value(const Arguments&)> body, const Value& held) {
  return {std::make_shared<Function>(std::move(body)), held};
}

Value Value::from_json(const Json& json, Origin origin) {
  if (json.is_string()) return Text(json.get_ref<const std::string&>(), origin);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<size_t>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_array()) {
    std::vector<Value> items;
    for (const Json& item : json) items.push_back(from_json(item, origin));
    return items;
  }
  if (!json.is_object()) return none();
  Dict dict;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    dict.set(Text(key, origin), from_json(item, origin));
  }
  return dict;
}

std::string_view Value::type_name() const {
  switch (type_) {
    case Type::Undefined: return "undefined";
    case Type::None: return "none";
    case Type::Bool: return "a boolean";
    case Type::Int: return "an integer";
    case Type::Unsigned: return "a huge integer";
    case Type::Float: return "a float";
    case Type::String:
    case Type::Markup: return "a string";
    case Type::List: return "a list";
    case Type::Tuple: return "a tuple";
    case Type::Generator: return "a generator";
    case Type::Dict: return "a dict";
    case Type::Object: break;
  }
  return "an object";
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !view().empty();
  if (is_dict()) return !dict().entries().empty();
  if (is_list()) return type_ == Type::Generator || !items().empty();
  return type_ == Type::Object;
}

int64_t Value::integer() const {
  if (!is_integer()) reject("an integer");
  return integer_;
}

double Value::number() const {
  if (!is_number()) reject("a number");
  if (type_ == Type::Unsigned) return static_cast<double>(static_cast<uint64_t>(integer_));
  return type_ == Type::Float ? number_ : static_cast<double>(integer_);
}

const Text& Value::text() const {
  if (!is_string()) reject("a string");
  return *static_cast<const Text*>(shared_.get());
}

const std::vector<Value>& Value::items() const {
  if (!is_list()) reject("a list");
  return *static_cast<const std::vector<Value>*>(shared_.get());
}

const Dict& Value::dict() const {
  if (!is_dict()) reject("a dict");
  return *static_cast<const Dict*>(shared_.get());
}

Object* Value::object() const {
  return type_ == Type::Object ? static_cast<Object*>(shared_.get()) : nullptr;
}

void Value::reject(std::string_view wanted) const {
  if (is_undefined() && name_) fail<TemplateError>("'{}' is undefined", name_);
  fail<TemplateError>("expected {}, not {}", wanted, type_name());
}

Dict Dict::of(const std::vector<Entry>& entries) {
  Dict dict;
  for (const auto& [key, value] : entries) dict.set(key, value);
  return dict;
}

const Value* Dict::find(std::string_view key) const {
  Budget::spend_on_bytes(key.size());
  if (entries_.size() >= kIndexedFrom) {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &entries_[found->second].second;
  }
  for (const auto& [name, value] : entries_) {
    if (name.is_string() && name.view() == key) return &value;
  }
  return nullptr;
}

const Value* Dict::find_value(const Value& key) const {
  if (key.is_string()) return find(key.view());
  for (const auto& [name, value] : entries_) {
    if (equal(name, key)) return &value;
  }
  return nullptr;
}

void Dict::set(Value key, Value value) {
  if (const Value* present = find_value(key)) {
    *const_cast<Value*>(present) = std::move(value);
    return;
  }
  lease_.grow(2 * sizeof(Entry));
  entries_.emplace_back(std::move(key), std::move(value));
  if (entries_.size() < kIndexedFrom) return;
  const size_t first = entries_.size() == kIndexedFrom ? 0 : entries_.size() - 1;
  for (size_t i = first; i < entries_.size(); ++i) {
    if (entries_[i].first.is_string()) index_.emplace(entries_[i].first.view(), i);
  }
}

const Value* Arguments::find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  Budget::spend(named.size() / 8);
  for (const auto& [key, value] : named) {
    if (key == name) return &value;
  }
  return nullptr;
}

const Value& Arguments::require(size_t position, std::string_view name) const {
  const Value* value = find(position, name);
  if (!value) fail<TemplateError>("the argument '{}' is missing", name);
  return *value;
}

const Value* Arguments::given(size_t position, std::string_view name) const {
  const Value* value = find(position, name);
  return value && !value->is_none() ? value : nullptr;
}

bool Arguments::flag(size_t position, std::string_view name, bool fallback) const {
  const Value* value = find(position, name);
  return value ? value->truthy() : fallback;
}

int64_t Arguments::integer(size_t position, std::string_view name, int64_t fallback) const {
  const Value* value = given(position, name);
  return value ? value->integer() : fallback;
}

Arguments Arguments::after(size_t skipped) const {
  const auto first = static_cast<ptrdiff_t>(std::min(skipped, positional.size()));
  return {{positional.begin() + first, positional.end()}, named};
}

}  // namespace lanner::jinja
