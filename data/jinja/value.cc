#include "data/jinja/value.h"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace lockstep {
namespace {

constexpr size_t kMostKeysToScan = 16;

const Value& ItemOrUndefined(std::span<const Value> items, size_t at) {
  static const Value kUndefined;
  return at < items.size() ? items[at] : kUndefined;
}

std::shared_ptr<const void> Borrow(const char* bytes) {
  return {std::shared_ptr<const void>(), bytes};
}

}  // namespace

struct Value::Container {
  // The place of `key`, or the number of keys.
  size_t Find(std::string_view key) const {
    if (index) {
      const auto found = index->find(key);
      return found == index->end() ? keys.size() : found->second;
    }
    size_t at = 0;
    while (at < keys.size() &&
           (keys[at].text() != key || !keys[at].is_string()))
      ++at;
    return at;
  }

  size_t Find(const Value& key) const {
    return key.is_string() ? Find(key.text())
                           : std::ranges::find(keys, key) - keys.begin();
  }

  void Measure() {
    for (const Value& key : keys) weight += key.weight();
    for (const Value& item : items) {
      weight += item.weight();
      depth = std::max(depth, item.depth() + 1);
    }
  }

  std::vector<Value> keys;
  std::vector<Value> items;
  std::unique_ptr<std::unordered_map<std::string_view, size_t>> index;
  int64_t weight = sizeof(Value);
  int depth = 1;
};

Value Value::String(std::string text) {
  const auto owner = std::make_shared<const std::string>(std::move(text));
  return {Kind::kString, std::ssize(*owner), {owner, owner->data()}};
}

Value Value::View(std::string_view text) {
  return {Kind::kString, std::ssize(text), Borrow(text.data())};
}

Value Value::Missing(std::string_view name) {
  return {Kind::kUndefined, std::ssize(name), Borrow(name.data())};
}

Value Value::List(std::vector<Value> items, Kind kind) {
  auto list = std::make_shared<Container>();
  list->items = std::move(items);
  list->Measure();
  return {kind, 0, std::move(list)};
}

Value Value::Dict(std::vector<Value> keys, std::vector<Value> values) {
  auto dict = std::make_shared<Container>();
  if (keys.size() > kMostKeysToScan) {
    dict->index =
        std::make_unique<std::unordered_map<std::string_view, size_t>>();
  }
  dict->keys.reserve(keys.size());
  dict->items.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t at = dict->Find(keys[i]);
    if (at == dict->keys.size()) {
      if (dict->index && keys[i].is_string())
        dict->index->emplace(keys[i].text(), at);
      dict->keys.push_back(std::move(keys[i]));
      dict->items.emplace_back();
    }
    dict->items[at] = std::move(values[i]);
  }
  dict->Measure();
  return {Kind::kDict, 0, std::move(dict)};
}

const Value::Container* Value::container() const {
  return is_list() || is_dict() ? static_cast<const Container*>(data_.get())
                                : nullptr;
}

std::span<const Value> Value::items() const {
  if (container() == nullptr) return {};
  return container()->items;
}

std::span<const Value> Value::keys() const {
  if (container() == nullptr) return {};
  return container()->keys;
}

const Value& Value::operator[](std::string_view key) const {
  return is_dict() ? ItemOrUndefined(items(), container()->Find(key))
                   : ItemOrUndefined({}, 0);
}

const Value& Value::At(const Value& key) const {
  return is_dict() ? ItemOrUndefined(items(), container()->Find(key))
                   : ItemOrUndefined({}, 0);
}

Value Value::With(std::string_view key, Value value) const {
  std::vector<Value> new_keys(keys().begin(), keys().end());
  std::vector<Value> values(items().begin(),
                            items().begin() + std::ssize(new_keys));
  new_keys.push_back(String(std::string(key)));
  values.push_back(std::move(value));
  return Dict(std::move(new_keys), std::move(values));
}

Value Value::Substring(std::string_view part) const {
  Value substring(Kind::kString, std::ssize(part), {data_, part.data()});
  substring.is_markup_ = is_markup_;
  return substring;
}

Value Value::AsMarkup() const {
  Value marked = *this;
  marked.is_markup_ = is_string();
  return marked;
}

int64_t Value::weight() const {
  if (container() != nullptr) return container()->weight;
  return static_cast<int64_t>(sizeof(Value) + text().size());
}

int Value::depth() const {
  return container() == nullptr ? 0 : container()->depth;
}

bool Value::Truth() const {
  if (!has_value()) return false;
  if (is_number()) return real() != 0;
  if (is_string()) return !text().empty();
  return container() == nullptr || !items().empty();
}

bool Value::operator==(const Value& other) const {
  if (is_integral() && other.is_integral()) return number_ == other.number_;
  if (is_number() && other.is_number()) return real() == other.real();
  if (kind_ != other.kind_) return false;
  if (is_string()) return text() == other.text();
  if (container() == nullptr) return !has_value() || number_ == other.number_;
  if (items().size() != other.items().size()) return false;
  for (size_t i = 0; i < items().size(); ++i) {
    const Value& twin = is_dict() ? other.At(keys()[i]) : other.items()[i];
    if (items()[i] != twin) return false;
  }
  return true;
}

std::string_view Value::Describe() const {
  static constexpr std::array<std::string_view, 12> kNames = {
      "undefined", "null",        "a boolean", "a number",
      "a number",  "a string",    "a list",    "a tuple",
      "an object", "a namespace", "a loop",    "a function"};
  return kNames[static_cast<size_t>(kind_)];
}

}  // namespace lockstep
