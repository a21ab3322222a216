#include "data/records/stored_values.h"

#include <algorithm>
#include <vector>

#include "data/jinja/python_string.h"
#include "data/jinja/value_parser.h"
#include "data/records/python_literal.h"
#include "data/records/turn_parser.h"

namespace lockstep {
namespace {

bool StartsNested(std::string_view text) {
  text = StripLeft(text);
  return text.starts_with('[') || text.starts_with('{');
}

// Such as [{"role": or [{'from':
bool StartsAsTurns(std::string_view text) {
  for (const std::string_view symbols : {"[", "{", "'\""}) {
    text = StripLeft(text);
    if (text.empty() || symbols.find(text.front()) == std::string_view::npos)
      return false;
    text.remove_prefix(1);
  }
  const std::string_view key = text.substr(0, text.find_first_of("'\""));
  return key == "role" || key == "from" || key == "content";
}

const Value& SpeakerOf(const Value& turn) {
  return turn["role"].is_defined() ? turn["role"] : turn["from"];
}

// Stricter than the turns' own parser, since an answer may be any JSON.
bool IsStoredTurn(const Value& value) {
  return SpeakerOf(value).is_string() &&
         (value["content"].is_defined() || value["value"].is_defined() ||
          value["tool_calls"].is_defined());
}

// `datasets` before version 4 stores a sequence of objects as one object of
// lists.
Value RowsOfColumns(const Value& columns) {
  const size_t count = SpeakerOf(columns).items().size();
  if (!std::ranges::all_of(columns.items(), [&](const Value& column) {
        return column.is_list() && column.items().size() == count;
      }))
    return columns;
  std::vector<Value> rows;
  for (size_t i = 0; i < count; ++i) {
    std::vector<Value> cells;
    for (const Value& column : columns.items())
      cells.push_back(column.items()[i]);
    rows.push_back(Value::Dict({columns.keys().begin(), columns.keys().end()},
                               std::move(cells)));
  }
  return Value::List(std::move(rows));
}

Value UnwrapObject(const Value& value) {
  if (!value.is_string() || !StartsNested(value.text())) return value;
  const Value inner = UnwrapJson(value);
  return inner.is_dict() ? inner : value;
}

// In `properties`, every member is a schema, whatever its name.
Value UnwrapSchemaPart(const Value& stored, bool is_properties, int depth) {
  Value part = UnwrapObject(stored);
  if (!part.is_dict() || depth == kMaxValueDepth) return part;
  std::vector<Value> members(part.items().begin(), part.items().end());
  for (size_t i = 0; i < members.size(); ++i) {
    const std::string_view key = part.keys()[i].text();
    if (is_properties || key == "function" || key == "parameters" ||
        key == "properties" || key == "items")
      members[i] = UnwrapSchemaPart(
          members[i], !is_properties && key == "properties", depth + 1);
  }
  return Value::Dict({part.keys().begin(), part.keys().end()},
                     std::move(members));
}

bool IsNull(const Value& value) { return value.kind() == Value::Kind::kNone; }

}  // namespace

Value UnwrapCell(const Value& value) {
  Value inner = UnwrapJson(value);
  if (!inner.is_string() || !StartsNested(inner.text())) return inner;
  const std::optional<std::string> json = PythonLiteralAsJson(inner.text());
  return json ? ParseValue(*json, "").value_or(inner) : inner;
}

absl::StatusOr<Value> TurnsOrText(const Value& value, std::string_view name) {
  if (value.is_string() && !StartsNested(value.text())) return value;
  Value inner = UnwrapCell(value);
  if (inner.is_string() && StartsAsTurns(inner.text())) {
    return InvalidArgument(
        "\"{}\" starts as a list of messages, but is neither valid JSON nor as "
        "Python prints one. It may be cut short, as a spreadsheet cuts a long "
        "cell. Save the data as JSONL or Parquet.",
        name);
  }
  if (SpeakerOf(inner).is_list()) inner = RowsOfColumns(inner);
  if (SpeakerOf(value).is_string() ||
      (IsStoredTurn(inner) && IsKnownRole(SpeakerOf(inner))))
    return Value::List({inner});
  if (!inner.is_list() || inner.items().empty()) return value;
  std::vector<Value> turns;
  for (const Value& turn : inner.items()) turns.push_back(UnwrapObject(turn));
  if (value.is_string() && !IsStoredTurn(turns.front())) return value;
  return Value::List(std::move(turns));
}

Value UnwrapSchema(const Value& tool) {
  return UnwrapSchemaPart(tool, /*is_properties=*/false, /*depth=*/0);
}

bool ShowsPadding(const Value& list) {
  return std::ranges::any_of(list.items(), [](const Value& item) {
    const Value& function =
        item["function"].is_dict() ? item["function"] : item;
    return (item["role"].text() == "user" && IsNull(item["tool_calls"])) ||
           std::ranges::any_of(function["parameters"]["properties"].items(),
                               IsNull);
  });
}

Value WithoutNullMembers(const Value& value) {
  if (!value.is_list() && !value.is_dict()) return value;
  std::vector<Value> keys;
  std::vector<Value> items;
  for (size_t i = 0; i < value.items().size(); ++i) {
    if (value.is_dict() && IsNull(value.items()[i])) continue;
    if (value.is_dict()) keys.push_back(value.keys()[i]);
    items.push_back(WithoutNullMembers(value.items()[i]));
  }
  return value.is_list() ? Value::List(std::move(items))
                         : Value::Dict(std::move(keys), std::move(items));
}

}  // namespace lockstep
