#include "kernels/cuda/attention/engines_by_kind.h"

#include <algorithm>

#include "kernels/cuda/attention/kernels.h"

namespace lockstep::cuda {
namespace {

class CombinedEngine final : public AttentionEngine {
 public:
  explicit CombinedEngine(EnginesByKind engines)
      : engines_(std::move(engines)) {}

  absl::Status Run(const AttentionForward& op, const Queue& queue) override {
    return EngineFor(op).Run(op, queue);
  }

  absl::Status Run(const AttentionBackward& op, const Queue& queue) override {
    return EngineFor(op.forward).Run(op, queue);
  }

  // No engine is asked to for wider heads.
  bool WritesFp8() const override {
    return std::ranges::all_of(engines_, [](const auto& entry) {
      return entry.first.head_size > kMostFlashHeadSize ||
             entry.second->WritesFp8();
    });
  }

 private:
  AttentionEngine& EngineFor(const AttentionForward& op) const {
    AttentionKind kind = AttentionKind::Of(op);
    if (!engines_.contains(kind)) kind.has_window = !kind.has_window;
    const auto found = engines_.find(kind);
    return *(found != engines_.end() ? found : engines_.begin())->second;
  }

  const EnginesByKind engines_;
};

}  // namespace

std::unique_ptr<AttentionEngine> CombineEngines(EnginesByKind engines) {
  if (engines.size() == 1) return std::move(engines.begin()->second);
  return std::make_unique<CombinedEngine>(std::move(engines));
}

}  // namespace lockstep::cuda
