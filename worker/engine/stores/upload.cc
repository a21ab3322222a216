#include "worker/engine/stores/upload.h"

#include <cstring>
#include <string>

#include "base/mxfp4.h"
#include "base/nf4.h"
#include "base/ordered_tasks.h"

namespace lockstep {
namespace {

constexpr int64_t kUploadElements = 1 << 20;
static_assert(kUploadElements % kNf4Block == 0 && kNf4Block % kMxfp4Block == 0);

struct HostBytes {
  std::byte* destination;
  std::string bytes;
};

class Uploader {
 public:
  Uploader(const ParameterSource& source, Stream& stream)
      : source_(source),
        tasks_([&stream](const std::vector<HostBytes>& pieces) {
          for (const auto& [destination, bytes] : pieces) {
            if (!bytes.empty())
              stream.Copy(bytes.data(), destination, std::ssize(bytes));
          }
          return stream.Synchronize();
        }) {}

  // `encode` gets the elements' values, on another thread.
  template <typename Encode>
  absl::Status Add(const Parameter& parameter, Range elements, Encode encode) {
    return tasks_.Add([&source = source_, &parameter, elements,
                       encode]() -> absl::StatusOr<std::vector<HostBytes>> {
      std::vector<float> values(elements.size());
      RETURN_IF_ERROR(source(parameter, elements, values.data()));
      return encode(values);
    });
  }

  absl::Status Finish() { return tasks_.Finish(); }

 private:
  const ParameterSource& source_;
  OrderedTasks<std::vector<HostBytes>> tasks_;
};

// The bytes of the frozen layout that one buffer holds.
struct FrozenWindow {
  bool Meets(Range bytes) const { return Intersection(bytes, held).size() > 0; }

  // What it holds of `bytes`, which belong at `begin`.
  HostBytes Cut(int64_t begin, const std::string& bytes) const {
    const Range part = Intersection({begin, begin + std::ssize(bytes)}, held);
    if (part.size() == 0) return {};
    return {data + (part.begin - held.begin),
            bytes.substr(part.begin - begin, part.size())};
  }

  Range held;
  std::byte* data;
};

absl::Status AddDense(const Parameter& parameter, int64_t origin, DType compute,
                      const FrozenWindow& window, Uploader& uploader) {
  const int64_t cols = parameter.cols;
  const int64_t row_bytes =
      StrideOf(cols, parameter.lora_cols) * SizeOf(compute);
  const int64_t rows_at_once = CeilDiv(kUploadElements, cols);
  // Each expert's matrix is followed by its adapters' rows.
  const int64_t height =
      parameter.lora_cols > 0 ? parameter.outputs() : parameter.rows;
  for (int64_t matrix = 0; matrix < parameter.rows / height; ++matrix) {
    for (int64_t i = 0; i < CeilDiv(height, rows_at_once); ++i) {
      const Range rows =
          Block(height, rows_at_once, i).Shifted(matrix * height);
      const Range bytes =
          Range{rows.begin * row_bytes, rows.end * row_bytes}.Shifted(
              origin + matrix * parameter.lora_cols * row_bytes);
      if (!window.Meets(bytes)) continue;
      RETURN_IF_ERROR(uploader.Add(
          parameter, {rows.begin * cols, rows.end * cols},
          [=](const std::vector<float>& values) {
            std::string encoded(bytes.size(), '\0');
            for (int64_t row = 0; row < rows.size(); ++row)
              ConvertElements(&values[row * cols], DType::kF32,
                              &encoded[row * row_bytes], compute, cols);
            return std::vector{window.Cut(bytes.begin, encoded)};
          }));
    }
  }
  return absl::OkStatus();
}

// Both strings have the right size.
void Quantize(Storage storage, std::span<const float> values,
              std::string& packed, std::string& scales) {
  auto* nibbles = reinterpret_cast<uint8_t*>(packed.data());
  if (storage == Storage::kMxfp4)
    return QuantizeMxfp4(values, nibbles,
                         reinterpret_cast<uint8_t*>(scales.data()));
  std::vector<float> largest(scales.size() / sizeof(float));
  QuantizeNf4(values, nibbles, largest.data());
  std::memcpy(scales.data(), largest.data(), scales.size());
}

absl::Status AddQuantized(const Parameter& parameter, int64_t origin,
                          const FrozenWindow& window, Uploader& uploader) {
  for (const QuantizedPart& part : QuantizedPartsOf(parameter)) {
    for (int64_t i = 0; i < CeilDiv(part.elements.size(), kUploadElements);
         ++i) {
      const Range piece = Block(part.elements.size(), kUploadElements, i);
      const Range packed =
          Range{piece.begin / 2, CeilDiv(piece.end, 2)}.Shifted(
              origin + part.packed.begin);
      const Range scales = Range{ScaleBytesOf(parameter, piece.begin),
                                 ScaleBytesOf(parameter, piece.end)}
                               .Shifted(origin + part.scales.begin);
      if (!window.Meets(packed) && !window.Meets(scales)) continue;
      RETURN_IF_ERROR(uploader.Add(
          parameter, piece.Shifted(part.elements.begin),
          [=, storage = parameter.storage](const std::vector<float>& values) {
            std::string packed_bytes(packed.size(), '\0');
            std::string scale_bytes(scales.size(), '\0');
            Quantize(storage, values, packed_bytes, scale_bytes);
            return std::vector{window.Cut(packed.begin, packed_bytes),
                               window.Cut(scales.begin, scale_bytes)};
          }));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status UploadTrained(const ParameterSource& source,
                           const ParameterLayout& trained,
                           const std::vector<UploadTarget>& targets,
                           Stream& stream) {
  Uploader uploader(source, stream);
  for (const auto& [extent, flat] : targets) {
    for (const ParameterRun& run : RunsIn(trained, extent)) {
      for (int64_t i = 0; i < CeilDiv(run.elements.size(), kUploadElements);
           ++i) {
        const Range piece = Block(run.elements.size(), kUploadElements, i);
        const Tensor target =
            flat.Cols(piece.Shifted(run.extent.begin - extent.begin));
        RETURN_IF_ERROR(uploader.Add(
            *run.parameter, piece.Shifted(run.elements.begin),
            [target](const std::vector<float>& values) {
              std::vector<HostBytes> pieces = {
                  {target.data, std::string(target.bytes(), '\0')}};
              ConvertElements(values.data(), DType::kF32,
                              pieces[0].bytes.data(), target.dtype,
                              target.cols);
              return pieces;
            }));
      }
    }
  }
  return uploader.Finish();
}

absl::Status UploadFrozen(const ParameterSource& source, const Arena& arena,
                          const Workload& work, int rank, Stream& stream) {
  const MemoryPlan& plan = arena.plan();
  Uploader uploader(source, stream);
  for (const Parameter* parameter : plan.frozen.parameters()) {
    FrozenWindow window{{0, plan.frozen_weights.cols},
                        arena[plan.frozen_weights].data};
    if (work.shard_weights && IsFetchedWithBlock(*parameter)) {
      const Range block = plan.frozen.ExtentOfBlock(parameter->block);
      window = {
          EvenPart(block.size(), work.shard_group, rank % work.shard_group)
              .Shifted(block.begin),
          arena[plan.frozen_shards[parameter->block]].data};
    }
    const int64_t origin = plan.frozen.ExtentOf(*parameter).begin;
    RETURN_IF_ERROR(
        parameter->is_quantized()
            ? AddQuantized(*parameter, origin, window, uploader)
            : AddDense(*parameter, origin, work.compute, window, uploader));
  }
  return uploader.Finish();
}

}  // namespace lockstep
