#include "data/tables/row_size.h"

#include <arrow/extension_type.h>
#include <arrow/visit_array_inline.h>

#include "base/json_size.h"
#include "base/text.h"
#include "base/units.h"
#include "data/jinja/value_parser.h"
#include "data/records/json_splitter.h"

namespace lockstep {

class RowSize::Visitor {
 public:
  Visitor(RowSize& size, int64_t row, bool holds_json)
      : size_(size), row_(row), holds_json_(holds_json) {}

  template <typename Column>
  arrow::Status Visit(const Column& column) {
    using Type = Column::TypeClass;
    if constexpr (arrow::is_base_binary_type<Type>::value ||
                  arrow::is_binary_view_like_type<Type>::value) {
      AddBytes(column.GetView(row_), Type::is_utf8);
    } else if constexpr (std::is_same_v<Type, arrow::FixedSizeBinaryType>) {
      size_.bytes_ += column.byte_width();
    } else if constexpr (requires { column.value_slice(row_); }) {
      const int64_t begin = column.value_offset(row_);
      const int64_t count = column.value_length(row_);
      if (count > kMaxValueCount) size_.values_ += kMaxValueCount;
      for (int64_t i = 0; i < count && size_.fits(); ++i)
        size_.Add(*column.values(), begin + i);
    } else if constexpr (std::is_same_v<Type, arrow::StructType>) {
      for (int i = 0; i < column.num_fields() && size_.fits(); ++i) {
        const arrow::Array& member = *column.field(i);
        if (member.IsValid(row_))
          size_.AddText(column.type()->field(i)->name());
        size_.Add(member, row_);
      }
    } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      AddStored(*column.dictionary(), column.GetValueIndex(row_), holds_json_);
    } else if constexpr (std::is_same_v<Column, arrow::ExtensionArray>) {
      AddStored(*column.storage(), row_,
                column.extension_type()->extension_name() == "arrow.json");
    }
    return arrow::Status::OK();
  }

  void AddStored(const arrow::Array& column, int64_t row, bool holds_json) {
    Visitor visitor(size_, row, holds_json);
    if (column.IsValid(row))
      ARROW_UNUSED(arrow::VisitArrayInline(column, &visitor));
  }

 private:
  void AddBytes(std::string_view bytes, bool is_utf8) {
    if (std::ssize(bytes) > kMaxRecordBytes ||
        (!is_utf8 && TextBytes(bytes) < bytes.size())) {
      size_.bytes_ += std::ssize(bytes);
      return;
    }
    size_.AddText(bytes);
    if (!holds_json_) return;
    const JsonSize json = MeasureJson(bytes);
    size_.values_ += json.values - 1;
    size_.json_depth_ = std::max(size_.json_depth_, json.depth);
  }

  RowSize& size_;
  int64_t row_;
  bool holds_json_;
};

void RowSize::Add(const arrow::Array& column, int64_t row) {
  ++values_;
  Visitor(*this, row, false).AddStored(column, row, /*holds_json=*/false);
}

void RowSize::AddText(std::string_view text) {
  int64_t bytes = std::ssize(text);
  for (const char byte : text) {
    if (byte == '"' || byte == '\\' || byte == '\n' || byte == '\t' ||
        byte == '\r') {
      bytes += 1;
    } else if (static_cast<uint8_t>(byte) < ' ') {
      bytes += 5;  // As in \u0001.
    }
  }
  bytes_ += bytes;
}

bool RowSize::fits() const {
  return bytes_ <= kMaxRecordBytes && values_ <= kMaxValueCount &&
         json_depth_ <= kMaxValueDepth;
}

std::string RowSize::Problem(std::string_view column) const {
  if (json_depth_ > kMaxValueDepth) {
    return fmt::format(
        "column \"{}\" nests more than {} levels deep. Flatten it.",
        Excerpt(column), kMaxValueDepth);
  }
  return fmt::format(
      "column \"{}\" takes it over the limit of {}. Split it into several.",
      Excerpt(column),
      bytes_ > kMaxRecordBytes ? FormatBytes(kMaxRecordBytes)
                               : Plural(kMaxValueCount, "value"));
}

}  // namespace lockstep
