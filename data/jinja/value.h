// The data that records hold and templates compute with.
#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// JSON's types with keys kept in order, and the few that Jinja adds.
// Ownership: immutable, and copies share their storage.
// Threading: any number of threads may read and copy one.
class Value {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kList,
    kTuple,
    kDict,
    // Handles, whose integer() only the template interpreter understands.
    kNamespace,
    kLoop,
    kFunction,
  };

  Value() = default;
  static Value None() { return {Kind::kNone, 0}; }
  static Value Bool(bool truth) { return {Kind::kBool, truth ? 1 : 0}; }
  static Value Integer(int64_t number) { return {Kind::kInteger, number}; }
  static Value Float(double number) {
    return {Kind::kFloat, std::bit_cast<int64_t>(number)};
  }
  static Value Handle(Kind kind, int64_t id) { return {kind, id}; }
  static Value String(std::string text);
  // A string that borrows `text`, which must outlive every copy.
  static Value View(std::string_view text);
  // Undefined, remembering for errors the borrowed `name` that was asked for.
  static Value Missing(std::string_view name);
  static Value List(std::vector<Value> items, Kind kind = Kind::kList);
  // The keys are strings or integers. A repeated one has its first place and
  // last value.
  static Value Dict(std::vector<Value> keys, std::vector<Value> values);

  Kind kind() const { return kind_; }
  bool is_defined() const { return kind_ != Kind::kUndefined; }
  // Neither undefined nor none.
  bool has_value() const { return kind_ > Kind::kNone; }
  bool is_integral() const {
    return kind_ == Kind::kBool || kind_ == Kind::kInteger;
  }
  bool is_number() const { return is_integral() || kind_ == Kind::kFloat; }
  bool is_string() const { return kind_ == Kind::kString; }
  bool is_list() const { return kind_ == Kind::kList || kind_ == Kind::kTuple; }
  bool is_dict() const { return kind_ == Kind::kDict; }

  int64_t integer() const { return number_; }
  double real() const {
    return kind_ == Kind::kFloat ? std::bit_cast<double>(number_)
                                 : static_cast<double>(number_);
  }
  // A string's bytes, or the name of what is Missing. Empty for other kinds.
  std::string_view text() const {
    if (!is_string() && is_defined()) return {};
    return {static_cast<const char*>(data_.get()),
            static_cast<size_t>(number_)};
  }
  // A list's items or a dict's values. Empty for other kinds.
  std::span<const Value> items() const;
  std::span<const Value> keys() const;
  // A dict's value for `key`. Undefined if it has none, or is no dict.
  const Value& operator[](std::string_view key) const;
  const Value& At(const Value& key) const;
  // This dict, or else an empty one, with `key` set to `value`.
  Value With(std::string_view key, Value value) const;

  // `part`, which lies within text(), as a string that shares its storage.
  Value Substring(std::string_view part) const;

  // Jinja's `safe` marks a string, after which `+` escapes what it is joined
  // to.
  bool is_markup() const { return is_markup_; }
  Value AsMarkup() const;

  // Roughly the bytes it would take with nothing shared, and how many
  // containers deep it goes. They bound the cost of visiting it.
  int64_t weight() const;
  int depth() const;

  // As in Python.
  bool Truth() const;
  bool operator==(const Value& other) const;

  // The kind as an error words it: "a string", "null".
  std::string_view Describe() const;

 private:
  struct Container;

  Value(Kind kind, int64_t number, std::shared_ptr<const void> data = nullptr)
      : kind_(kind), number_(number), data_(std::move(data)) {}
  const Container* container() const;

  Kind kind_ = Kind::kUndefined;
  bool is_markup_ = false;
  int64_t number_ = 0;  // For text, its size.
  std::shared_ptr<const void> data_;
};

}  // namespace lockstep
