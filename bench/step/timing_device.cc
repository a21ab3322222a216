#include "bench/step/timing_device.h"

#include "kernels/op_check.h"

namespace lockstep {
namespace {

double BytesOf(std::initializer_list<Tensor> tensors) {
  double bytes = 0;
  for (const Tensor& t : tensors)
    bytes += t.present() ? static_cast<double>(t.bytes()) : 0;
  return bytes;
}

// A tensor that is both read and written is named twice.
struct LeastWork {
  OpCost operator()(const Zero& op) const { return Moving({op.out}); }
  OpCost operator()(const Convert& op) const { return Moving({op.in, op.out}); }
  OpCost operator()(const MatMul& op) const {
    OpCost cost =
        Moving({op.a, op.b, op.out, op.accumulate ? op.out : Tensor()});
    cost.flops = 2.0 * static_cast<double>(op.a.size()) *
                 static_cast<double>(op.out.cols);
    return cost;
  }
  OpCost operator()(const AddRows& op) const {
    return Moving({op.in, op.out, op.out});
  }
  OpCost operator()(const EmbeddingForward& op) const {
    return Moving({op.token_table.Rows({0, op.out.rows}), op.out});
  }
  OpCost operator()(const EmbeddingBackward& op) const {
    return Moving({op.d_out, op.d_out, op.d_out});
  }
  OpCost operator()(const NormForward& op) const {
    return Moving({op.x, op.addend, op.sum, op.out});
  }
  OpCost operator()(const NormBackward& op) const {
    return Moving({op.x, op.d_out, op.d_residual, op.d_residual, op.d_x});
  }
  OpCost operator()(const ActivationForward& op) const {
    return Moving({op.in, op.out});
  }
  OpCost operator()(const ActivationBackward& op) const {
    return Moving({op.in, op.d_out, op.d_in});
  }
  OpCost operator()(const Rope& op) const { return Moving({op.x, op.x}); }
  OpCost operator()(const AttentionForward& op) const {
    OpCost cost = Moving({op.q, op.k, op.v, op.out});
    cost.flops = 2.0 * static_cast<double>(op.q.size() * op.sequence_length);
    return cost;
  }
  OpCost operator()(const AttentionBackward& op) const {
    const OpCost forward = (*this)(op.forward);
    return {.bytes = 2 * forward.bytes, .flops = 2.5 * forward.flops};
  }
  OpCost operator()(const CrossEntropy& op) const {
    return Moving({op.logits, op.logits});
  }
  OpCost operator()(const Sum& op) const { return Moving({op.in}); }
  OpCost operator()(const PlanUpdate& /*op*/) const { return {}; }
  OpCost operator()(const AdamW& op) const {
    return {.bytes = 8 * BytesOf({op.master}) +
                     (op.weights.data != op.master.data ? BytesOf({op.weights})
                                                        : 0)};
  }

  static OpCost Moving(std::initializer_list<Tensor> tensors) {
    return {.bytes = BytesOf(tensors)};
  }
};

std::string LabelOf(const Op& op) {
  const auto* product = std::get_if<MatMul>(&op);
  if (product == nullptr) return std::string(NameOf(op));
  return fmt::format("MatMul {}{} {} x {} x {}",
                     product->transpose_a ? 'T' : 'N',
                     product->transpose_b ? 'T' : 'N', product->out.rows,
                     product->out.cols, product->a.size() / product->out.rows);
}

}  // namespace

class TimingDevice::TimingStream final : public Stream {
 public:
  TimingStream(TimingDevice& owner, StreamRole role)
      : owner_(owner), stream_(owner.device_.CreateStream(role)) {}

  void Run(const Op& op) override {
    const Sample& sample = owner_.samples_.emplace_back(
        Sample{op, owner_.device_.CreateTimedEvent(),
               owner_.device_.CreateTimedEvent()});
    stream_->Record(*sample.before);
    stream_->Run(op);
    stream_->Record(*sample.after);
  }
  void Copy(const void* from, void* to, int64_t bytes) override {
    stream_->Copy(from, to, bytes);
  }
  void Call(std::function<absl::Status()> function) override {
    stream_->Call(std::move(function));
  }
  void Record(Event& event) override { stream_->Record(event); }
  void Wait(const Event& event) override { stream_->Wait(event); }
  absl::Status Synchronize() override { return stream_->Synchronize(); }

 private:
  TimingDevice& owner_;
  std::unique_ptr<Stream> stream_;
};

std::unique_ptr<Stream> TimingDevice::CreateStream(StreamRole role) {
  return std::make_unique<TimingStream>(*this, role);
}

std::map<std::string, OpCost> TimingDevice::TakeCosts() {
  std::map<std::string, OpCost> costs;
  for (const Sample& sample : std::exchange(samples_, {})) {
    const OpCost least = std::visit(LeastWork(), sample.op);
    OpCost& cost = costs[LabelOf(sample.op)];
    ++cost.calls;
    cost.seconds += sample.after->SecondsSince(*sample.before);
    cost.bytes += least.bytes;
    cost.flops += least.flops;
  }
  return costs;
}

}  // namespace lockstep
