#include "data/jinja/value_parser.h"

#include <algorithm>
#include <limits>

#include "base/json.h"
#include "base/json_size.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Builds a Value from the events of nlohmann's parser.
class ValueBuilder final : public Json::json_sax_t {
 public:
  bool null() override { return Add(Value::None()); }
  bool boolean(bool truth) override { return Add(Value::Bool(truth)); }
  bool number_integer(int64_t number) override {
    return Add(Value::Integer(number));
  }
  bool number_unsigned(uint64_t number) override {
    return Add(number > std::numeric_limits<int64_t>::max()
                   ? Value::Float(static_cast<double>(number))
                   : Value::Integer(static_cast<int64_t>(number)));
  }
  bool number_float(double number, const std::string& /*text*/) override {
    return Add(Value::Float(number));
  }
  bool string(std::string& text) override { return Add(Value::String(text)); }
  bool binary(Json::binary_t& /*bytes*/) override { return false; }
  bool key(std::string& text) override {
    open_.back().keys.push_back(Value::String(text));
    return true;
  }
  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_object() override {
    Level level = Close();
    Value dict = Value::Dict(level.keys, std::move(level.items));
    if (dict.keys().size() < level.keys.size()) {
      repeated_key_ =
          std::ranges::mismatch(level.keys, dict.keys()).in1->text();
    }
    return Add(std::move(dict));
  }
  bool end_array() override { return Add(Value::List(Close().items)); }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    problem_ = fmt::format(
        "this is not valid JSON ({}). Repair it: JSON has double quotes, and "
        "no comments, trailing commas or NaN",
        Excerpt(error.what(), kMaxJsonErrorBytes));
    problem_offset_ = position - 1;
    return false;
  }

  const Value& result() const { return open_.front().items.front(); }
  const std::string& problem() const { return problem_; }
  size_t problem_offset() const { return problem_offset_; }
  const std::string& repeated_key() const { return repeated_key_; }

 private:
  struct Level {
    std::vector<Value> keys;
    std::vector<Value> items;
  };

  bool Add(Value value) {
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool Open() {
    open_.emplace_back();
    if (std::ssize(open_) <= kMaxValueDepth + 1) return true;
    problem_ = fmt::format(
        "the JSON nests more than {} levels deep. Flatten it", kMaxValueDepth);
    return false;
  }

  Level Close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  std::vector<Level> open_ = std::vector<Level>(1);
  std::string problem_;
  size_t problem_offset_ = 0;
  std::string repeated_key_;
};

}  // namespace

absl::StatusOr<Value> ParseValue(std::string_view json, std::string_view path,
                                 int64_t first_line,
                                 std::string* repeated_key) {
  if (std::ssize(json) > kMaxValueCount &&
      MeasureJson(json).values > kMaxValueCount) {
    return InvalidArgument(
        "{}:{}: the JSON holds more than {} values. Split it up.", path,
        first_line, kMaxValueCount);
  }
  ValueBuilder builder;
  if (Json::sax_parse(json, &builder)) {
    if (repeated_key != nullptr) *repeated_key = builder.repeated_key();
    return builder.result();
  }
  const std::string_view before = json.substr(0, builder.problem_offset());
  return InvalidArgument(
      "{}:{}: {}.", path,
      first_line + std::count(before.begin(), before.end(), '\n'),
      builder.problem());
}

Value UnwrapJson(const Value& value) {
  return value.is_string() && value.Truth()
             ? ParseValue(value.text(), "").value_or(value)
             : value;
}

}  // namespace lockstep
