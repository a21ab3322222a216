#include "data/tables/cell_json.h"

#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/visit_array_inline.h>

#include "base/text.h"

namespace lockstep {
namespace {

class CellReader {
 public:
  explicit CellReader(int64_t row) : row_(row) {}

  template <typename Column>
  arrow::Status Visit(const Column& column) {
    using Type = Column::TypeClass;
    if constexpr (arrow::is_boolean_type<Type>::value ||
                  arrow::is_integer_type<Type>::value ||
                  std::is_same_v<Type, arrow::FloatType> ||
                  std::is_same_v<Type, arrow::DoubleType>) {
      cell = column.Value(row_);
    } else if constexpr (arrow::is_base_binary_type<Type>::value ||
                         arrow::is_binary_view_like_type<Type>::value) {
      const std::string text(column.GetView(row_));
      cell = Type::is_utf8 || RepairUtf8(text) == text
                 ? OrderedJson(text)
                 : OrderedJson{{"bytes", text.size()}};
    } else if constexpr (std::is_same_v<Type, arrow::MapType>) {
      ReadMap(column);
    } else if constexpr (requires { column.value_slice(row_); }) {
      cell = OrderedJson::array();
      for (int64_t i = 0; i < column.value_length(row_); ++i)
        cell.push_back(
            CellAsJson(*column.values(), column.value_offset(row_) + i));
    } else if constexpr (std::is_same_v<Type, arrow::StructType>) {
      cell = OrderedJson::object();
      for (int i = 0; i < column.num_fields(); ++i)
        cell[column.type()->field(i)->name()] =
            CellAsJson(*column.field(i), row_);
    } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      cell = CellAsJson(*column.dictionary(), column.GetValueIndex(row_));
    } else if constexpr (std::is_same_v<Column, arrow::ExtensionArray>) {
      cell = CellAsJson(*column.storage(), row_);
    } else {
      cell = column.GetScalar(row_).ValueOrDie()->ToString();
    }
    return arrow::Status::OK();
  }

  OrderedJson cell;

 private:
  void ReadMap(const arrow::MapArray& column) {
    cell = OrderedJson::object();
    for (int64_t i = column.value_offset(row_);
         i < column.value_offset(row_ + 1); ++i) {
      const OrderedJson key = CellAsJson(*column.keys(), i);
      cell[key.is_string() ? key.get<std::string>() : key.dump()] =
          CellAsJson(*column.items(), i);
    }
  }

  int64_t row_;
};

}  // namespace

OrderedJson CellAsJson(const arrow::Array& column, int64_t row) {
  CellReader reader(row);
  if (column.IsNull(row) || !arrow::VisitArrayInline(column, &reader).ok())
    return nullptr;
  return std::move(reader.cell);
}

}  // namespace lockstep
