#include "plan/parameter_layout.h"

#include <algorithm>

#include "base/mxfp4.h"
#include "base/nf4.h"

namespace lockstep {
namespace {

// The alignment that cuBLASLt assumes.
constexpr int64_t kAlignmentBytes = 256;
constexpr int64_t kAlignmentElements = kAlignmentBytes / SizeOf(DType::kBF16);

std::vector<const Parameter*> ParametersThat(bool train,
                                             const ModelDescription& model) {
  std::vector<const Parameter*> found;
  for (const Parameter& parameter : model.parameters()) {
    if ((parameter.storage == Storage::kTrainable) == train)
      found.push_back(&parameter);
  }
  return found;
}

}  // namespace

ParameterLayout::ParameterLayout(const ModelDescription& model)
    : extents_(model.parameters().size()), blocks_(model.blocks.size()) {}

ParameterLayout ParameterLayout::OfTrained(const ModelDescription& model,
                                           int shards) {
  std::vector<const Parameter*> order = ParametersThat(/*train=*/true, model);
  std::ranges::stable_sort(order, {}, [](const Parameter* parameter) {
    return std::tuple(!parameter->has_transient_gradient(),
                      !parameter->is_vector(), -parameter->stage);
  });
  ParameterLayout layout(model);
  for (size_t i = 0; i < order.size(); ++i) {
    const Parameter& parameter = *order[i];
    const bool among_vectors = parameter.is_vector() && i + 1 < order.size() &&
                               order[i + 1]->is_vector();
    layout.Append(parameter, StoredElementsOf(parameter),
                  kAlignmentElements * (among_vectors ? 1 : shards));
  }
  return layout;
}

ParameterLayout ParameterLayout::OfFrozen(const ModelDescription& model,
                                          DType compute, int shards) {
  std::vector<const Parameter*> order = ParametersThat(/*train=*/false, model);
  std::ranges::stable_sort(order, {}, [](const Parameter* parameter) {
    return IsFetchedWithBlock(*parameter);
  });
  ParameterLayout layout(model);
  for (const Parameter* parameter : order) {
    const int64_t bytes = parameter->is_quantized()
                              ? QuantizedPartsOf(*parameter).back().scales.end
                              : StoredElementsOf(*parameter) * SizeOf(compute);
    const int64_t multiple =
        kAlignmentBytes * (IsFetchedWithBlock(*parameter) ? shards : 1);
    layout.Append(*parameter, RoundUp(bytes, multiple), /*end_multiple=*/1);
  }
  return layout;
}

void ParameterLayout::Append(const Parameter& parameter, int64_t size,
                             int64_t end_multiple) {
  const Range extent{size_, RoundUp(size_ + size, end_multiple)};
  parameters_.push_back(&parameter);
  extents_[parameter.index] = extent;
  size_ = extent.end;
  if (!IsFetchedWithBlock(parameter)) return;
  Range& block = blocks_[parameter.block];
  block = {block.size() > 0 ? block.begin : extent.begin, extent.end};
}

int64_t ScaleBytesOf(const Parameter& parameter, int64_t elements) {
  return parameter.storage == Storage::kMxfp4
             ? CeilDiv(elements, kMxfp4Block)
             : CeilDiv(elements, kNf4Block) * SizeOf(DType::kF32);
}

std::vector<QuantizedPart> QuantizedPartsOf(const Parameter& parameter) {
  int64_t end = 0;
  const auto next = [&](int64_t bytes) {
    const int64_t begin = RoundUp(end, kAlignmentBytes);
    return Range{begin, end = begin + bytes};
  };
  const std::vector<Range> outputs = parameter.experts > 0
                                         ? std::vector{Range{0, parameter.rows}}
                                         : parameter.parts;
  std::vector<QuantizedPart> parts;
  parts.reserve(outputs.size());
  for (const Range rows : outputs) {
    const Range elements = parameter.ElementsOf(rows);
    parts.push_back({.elements = elements,
                     .packed = next(CeilDiv(elements.size(), 2)),
                     .scales = next(ScaleBytesOf(parameter, elements.size()))});
  }
  return parts;
}

}  // namespace lockstep
