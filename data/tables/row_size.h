#pragma once

#include <arrow/array.h>

#include <string>
#include <string_view>

namespace lockstep {

// Holds a row to the limits of a JSON record before it is made into one. A few
// stored bytes can stand for billions of values, so it stops at the limit, and
// it allocates nothing.
class RowSize {
 public:
  void Add(const arrow::Array& column, int64_t row);
  void AddText(std::string_view text);

  bool fits() const;
  // For a row that stopped fitting at this column.
  std::string Problem(std::string_view column) const;

 private:
  class Visitor;

  int64_t bytes_ = 0;  // As JSON, leaving out numbers and punctuation.
  int64_t values_ = 0;
  int64_t json_depth_ = 0;  // Of the deepest arrow.json cell.
};

}  // namespace lockstep
