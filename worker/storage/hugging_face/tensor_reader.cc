#include "worker/storage/hugging_face/tensor_reader.h"

#include <algorithm>
#include <vector>

#include "base/mxfp4.h"

namespace lockstep {
namespace {

Range BytesOfUnits(const FileTensor& tensor, Range units, int64_t unit_bytes) {
  return Range{units.begin * unit_bytes, units.end * unit_bytes}.Shifted(
      tensor.stored.bytes.begin);
}

absl::StatusOr<std::shared_ptr<const std::string>> ReadSlab(
    const PlacedTensor& tensor, Range bytes) {
  ASSIGN_OR_RETURN(std::string contents, tensor.found.file.Read(bytes));
  return std::make_shared<const std::string>(std::move(contents));
}

// Unlike the plain tensor, its rows are outputs.
absl::Status ReadMxfp4Rows(const PlacedTensor& tensor, const FileTensor& scales,
                           const StoredOrder& order, int64_t matrix, Range rows,
                           float* out) {
  Range stored{order.outputs(), 0};
  for (int64_t row = rows.begin; row < rows.end; ++row)
    stored = {std::min(stored.begin, order.StoredOutput(row)),
              std::max(stored.end, order.StoredOutput(row) + 1)};
  const auto read = [&](const FileTensor& part, int64_t row_bytes,
                        std::vector<uint8_t>& bytes) {
    bytes.resize(stored.size() * row_bytes);
    return part.file.Read(
        BytesOfUnits(part, stored.Shifted(matrix * order.outputs()), row_bytes),
        bytes.data());
  };
  const int64_t cols = order.cols();
  std::vector<uint8_t> packed;
  std::vector<uint8_t> exponents;
  RETURN_IF_ERROR(read(tensor.found, cols / 2, packed));
  RETURN_IF_ERROR(read(scales, cols / kMxfp4Block, exponents));
  for (int64_t row = rows.begin; row < rows.end; ++row, out += cols) {
    const int64_t first = (order.StoredOutput(row) - stored.begin) * cols;
    DequantizeMxfp4(&packed[first / 2], &exponents[first / kMxfp4Block],
                    {out, out + cols});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status TensorReader::Read(const PlacedTensor& tensor, Range elements,
                                float* out) {
  if (!tensor.order) {
    ASSIGN_OR_RETURN(const std::string bytes,
                     tensor.found.file.Read(BytesOfUnits(
                         tensor.found, elements, SizeOf(tensor.dtype))));
    ConvertElements(bytes.data(), tensor.dtype, out, DType::kF32,
                    elements.size());
    return absl::OkStatus();
  }
  const StoredOrder& order = *tensor.order;
  const int64_t cols = order.cols();
  const int64_t size = order.outputs() * cols;
  for (int64_t matrix = elements.begin / size; matrix * size < elements.end;
       ++matrix) {
    const Range own = Intersection(elements.Shifted(-matrix * size), {0, size});
    const Range rows{own.begin / cols, CeilDiv(own.end, cols)};
    if (rows.size() * cols == own.size()) {
      RETURN_IF_ERROR(ReadRows(tensor, order, matrix, rows, out));
    } else {
      std::vector<float> whole_rows(rows.size() * cols);
      RETURN_IF_ERROR(ReadRows(tensor, order, matrix, rows, whole_rows.data()));
      std::copy_n(&whole_rows[own.begin % cols], own.size(), out);
    }
    out += own.size();
  }
  return absl::OkStatus();
}

absl::Status TensorReader::ReadRows(const PlacedTensor& tensor,
                                    const StoredOrder& order, int64_t matrix,
                                    Range rows, float* out) {
  if (tensor.mxfp4_scales)
    return ReadMxfp4Rows(tensor, *tensor.mxfp4_scales, order, matrix, rows,
                         out);
  const int64_t width = SizeOf(tensor.dtype);
  const int64_t count = rows.size() * order.cols();
  const Range bytes = BytesOfUnits(tensor.found, order.SlabOf(matrix), width);
  ASSIGN_OR_RETURN(const std::shared_ptr<const std::string> slab,
                   count* width == bytes.size() ? ReadSlab(tensor, bytes)
                                                : KeptSlab(tensor, bytes));
  std::string ours(count * width, '\0');
  order.FromSlab(slab->data(), matrix, rows, width, ours.data());
  ConvertElements(ours.data(), tensor.dtype, out, DType::kF32, count);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const std::string>> TensorReader::KeptSlab(
    const PlacedTensor& tensor, Range bytes) {
  // Threads take strips in order, so they are at one slab or the next.
  constexpr size_t kMostSlabs = 2;
  const MutexLock lock(mutex_);
  for (const Slab& slab : slabs_) {
    if (slab.tensor == &tensor && slab.bytes == bytes) return slab.contents;
  }
  if (slabs_.size() == kMostSlabs) slabs_.pop_front();
  ASSIGN_OR_RETURN(auto contents, ReadSlab(tensor, bytes));
  slabs_.push_back({&tensor, bytes, contents});
  return contents;
}

}  // namespace lockstep
