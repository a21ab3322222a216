#include "data/tables/cell_json.h"

#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/key_value_metadata.h>
#include <arrow/visit_array_inline.h>

#include <unordered_map>

#include "absl/strings/str_split.h"
#include "base/text.h"

namespace lockstep {
namespace {

OrderedJson NestedAsJson(const arrow::Array& column, int64_t row,
                         const CellNotes& notes);

// Of a list's items, since lists add nothing that matters here.
const Json& InnerFeature(const Json& feature) {
  if (feature.is_array() && !feature.empty()) return InnerFeature(feature[0]);
  return Member(feature, "_type").is_string() && feature.contains("feature")
             ? InnerFeature(feature["feature"])
             : feature;
}

// A label of -1 is one that was withheld.
OrderedJson NameOfLabel(int64_t label, const Json& names) {
  return label >= 0 && label < std::ssize(names) && names[label].is_string()
             ? OrderedJson(names[label].get<std::string>())
             : OrderedJson();
}

// What an arrow.json value holds, as it is written. Null for other values.
OrderedJson JsonTextOf(const arrow::Array& column, int64_t row,
                       const CellNotes& notes) {
  if (column.type_id() != arrow::Type::EXTENSION || column.IsNull(row))
    return nullptr;
  const auto& values = static_cast<const arrow::ExtensionArray&>(column);
  return values.extension_type()->extension_name() == "arrow.json"
             ? NestedAsJson(*values.storage(), row, notes)
             : OrderedJson();
}

OrderedJson ParseJsonText(const OrderedJson& text) {
  OrderedJson value =
      OrderedJson::parse(text.get_ref<const std::string&>(), nullptr,
                         /*allow_exceptions=*/false);
  return value.is_discarded() ? text : value;
}

// `datasets` does not quote a string that is itself JSON, such as the answer
// 3.50. What it encodes has no space after a colon.
OrderedJson ContentOfJsonText(const OrderedJson& text, bool is_tool_result) {
  OrderedJson value = ParseJsonText(text);
  const bool is_parts = value.is_array() && !value.empty() &&
                        value[0].is_object() && value[0].contains("type");
  const bool is_result =
      is_tool_result && value.is_structured() &&
      text.get_ref<const std::string&>().find("\": ") == std::string::npos;
  return value.is_string() || is_parts || is_result ? value : text;
}

class CellReader {
 public:
  CellReader(int64_t row, const CellNotes& notes) : row_(row), notes_(notes) {}

  template <typename Column>
  arrow::Status Visit(const Column& column) {
    using Type = Column::TypeClass;
    if constexpr (arrow::is_integer_type<Type>::value) {
      cell = column.Value(row_);
      if (!notes_.feature->is_null()) NameLabel();
    } else if constexpr (arrow::is_boolean_type<Type>::value ||
                         std::is_same_v<Type, arrow::FloatType> ||
                         std::is_same_v<Type, arrow::DoubleType>) {
      cell = column.Value(row_);
    } else if constexpr (arrow::is_base_binary_type<Type>::value ||
                         arrow::is_binary_view_like_type<Type>::value) {
      const std::string_view text = column.GetView(row_);
      cell = Type::is_utf8 || TextBytes(text) == text.size()
                 ? OrderedJson(text)
                 : OrderedJson{{"bytes", text.size()}};
    } else if constexpr (std::is_same_v<Type, arrow::MapType>) {
      ReadMap(column);
    } else if constexpr (requires { column.value_slice(row_); }) {
      ReadList(*column.values(), column.value_offset(row_),
               column.value_length(row_));
    } else if constexpr (std::is_same_v<Type, arrow::StructType>) {
      ReadStruct(column);
    } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      cell = NestedAsJson(*column.dictionary(), column.GetValueIndex(row_),
                          notes_);
    } else if constexpr (std::is_same_v<Column, arrow::ExtensionArray>) {
      const OrderedJson text = JsonTextOf(column, row_, notes_);
      cell = text.is_string() ? ParseJsonText(text)
                              : NestedAsJson(*column.storage(), row_, notes_);
    } else {
      cell = column.GetScalar(row_).ValueOrDie()->ToString();
    }
    return arrow::Status::OK();
  }

  OrderedJson cell;

 private:
  void NameLabel() {
    const Json& names = Member(*notes_.feature, "names");
    if (names.is_array()) cell = NameOfLabel(cell.get<int64_t>(), names);
  }

  void ReadList(const arrow::Array& items, int64_t begin, int64_t count) {
    cell = OrderedJson::array();
    for (int64_t i = 0; i < count; ++i) {
      CellNotes notes = notes_;
      if (!notes.mapped->is_null())
        notes.mapped = &Member(*notes.mapped, std::to_string(i));
      cell.push_back(NestedAsJson(items, begin + i, notes));
    }
  }

  void ReadStruct(const arrow::StructArray& column) {
    cell = OrderedJson::object();
    for (int i = 0; i < column.num_fields(); ++i) {
      const std::string& name = column.type()->field(i)->name();
      const CellNotes notes = notes_.OfMember(name);
      const OrderedJson content =
          name == "content" ? JsonTextOf(*column.field(i), row_, notes)
                            : OrderedJson();
      const auto role =
          content.is_string() ? column.GetFieldByName("role") : nullptr;
      OrderedJson member =
          role ? ContentOfJsonText(content,
                                   NestedAsJson(*role, row_, notes) == "tool")
               : NestedAsJson(*column.field(i), row_, notes);
      if (!member.is_null() || !notes.mapped->is_null())
        cell[name] = std::move(member);
    }
  }

  void ReadMap(const arrow::MapArray& column) {
    cell = OrderedJson::object();
    // Its own look-up is linear, and a map may have a million keys.
    auto& members = cell.get_ref<OrderedJson::object_t&>();
    members.reserve(column.value_length(row_));
    std::unordered_map<std::string, OrderedJson*> values;
    for (int64_t i = column.value_offset(row_);
         i < column.value_offset(row_ + 1); ++i) {
      const OrderedJson key = NestedAsJson(*column.keys(), i, notes_);
      const std::string name =
          key.is_string() ? key.get<std::string>() : key.dump();
      OrderedJson*& value = values[name];
      if (value == nullptr) value = &members.emplace_back(name, nullptr).second;
      *value = NestedAsJson(*column.items(), i, notes_);
    }
  }

  int64_t row_;
  const CellNotes& notes_;
};

OrderedJson NestedAsJson(const arrow::Array& column, int64_t row,
                         const CellNotes& notes) {
  CellReader reader(row, notes);
  if (column.IsNull(row) || !arrow::VisitArrayInline(column, &reader).ok())
    return nullptr;
  return std::move(reader.cell);
}

}  // namespace

CellNotes CellNotes::OfMember(const std::string& name) const {
  return {&InnerFeature(Member(*feature, name)), &Member(*mapped, name)};
}

TableNotes::TableNotes(const arrow::Schema& schema,
                       const std::vector<std::string>& mapped_paths) {
  if (schema.metadata() != nullptr) {
    const Json described =
        ParseJsonObject(schema.metadata()->Get("huggingface").ValueOr("{}"), "")
            .value_or(Json());
    features_ = Member(Member(described, "info"), "features");
  }
  for (const std::string& path : mapped_paths) {
    Json* node = &mapped_;
    for (const absl::string_view step : absl::StrSplit(path, '.'))
      node = &(*node)[std::string(step)];
    if (node->is_null()) *node = Json::object();
  }
}

OrderedJson CellAsJson(const arrow::Array& column, int64_t row,
                       const CellNotes& notes) {
  OrderedJson text = JsonTextOf(column, row, notes);
  if (!text.is_string()) return NestedAsJson(column, row, notes);
  // The rest may be text that looks like JSON. As in a CSV file, the record's
  // parser unwraps it where it expects more than text.
  if (text.get_ref<const std::string&>().find_first_of("[{") == 0) return text;
  const OrderedJson value = ParseJsonText(text);
  return value.is_string() || value.is_null() ? value : text;
}

}  // namespace lockstep
