#include "kernels/cuda/cuda_stream.h"

#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/linear_attention/chunked_delta_rule.h"
#include "kernels/cuda/matmul/dropout_mma.h"
#include "kernels/op_check.h"
#include "kernels/unfused.h"

namespace lockstep::cuda {
namespace {

const char* DomainOf(StreamRole role) {
  if (role == StreamRole::kCompute) return "Lockstep compute";
  return role == StreamRole::kCommunication ? "Lockstep communication"
                                            : "Lockstep transfer";
}

template <typename Typed>
constexpr bool kCanAddFp8Output =
    std::is_same_v<Typed, NormForward> || std::is_same_v<Typed, NormBackward> ||
    std::is_same_v<Typed, AttentionForward>;

template <typename Typed>
bool FusesFp8Output(const Typed& /*op*/, const DeviceState& state) {
  return state.fuses_fp8_outputs;
}

bool FusesFp8Output(const AttentionForward& op, const DeviceState& state) {
  return state.fuses_fp8_outputs && state.attention->WritesFp8() &&
         FlashSupports(op);
}

}  // namespace

bool DeviceState::Allocated(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  auto block = allocations.upper_bound(byte);
  if (block == allocations.begin()) return false;
  --block;
  return byte < block->first + block->second;
}

CudaEvent::CudaEvent(DeviceState& state, bool timed)
    : state_(state), timed_(timed) {
  state.health.Update(
      cudaEventCreateWithFlags(
          &event_, timed ? cudaEventDefault : cudaEventDisableTiming),
      "Creating an event");
}

CudaEvent::~CudaEvent() {
  if (event_ != nullptr) cudaEventDestroy(event_);
}

double CudaEvent::SecondsSince(const Event& earlier) const {
  float milliseconds = 0;
  state_.health.Update(
      cudaEventElapsedTime(
          &milliseconds, static_cast<const CudaEvent&>(earlier).event_, event_),
      "Reading a timer");
  return milliseconds / 1e3;
}

CudaStream::CudaStream(DeviceState& state, StreamRole role, Memory scratch)
    : state_(state),
      scratch_(std::move(scratch)),
      queue_{.scratch = scratch_.get(),
             .multiprocessors = state.multiprocessors,
             .max_shared_bytes = state.max_shared_bytes},
      phases_(nvtxDomainCreateA(DomainOf(role))) {
  int least = 0;
  int greatest = 0;
  state.health.Update(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                      "Creating a stream");
  // A collective's blocks go first whenever a multiprocessor comes free.
  state.health.Update(cudaStreamCreateWithPriority(
                          &queue_.stream, cudaStreamNonBlocking,
                          role == StreamRole::kCompute ? least : greatest),
                      "Creating a stream");
}

CudaStream::~CudaStream() {
  EndPhase();
  if (native() == nullptr) return;
  // After a failure work may still be queued, host calls among it.
  cudaStreamSynchronize(native());
  cudaStreamDestroy(native());
}

void CudaStream::Run(const Op& op) {
  if (!state_.health.Update(CheckOp(op))) return;
  if (const auto* rule = std::get_if<DeltaRuleForward>(&op)) {
    if (const auto check = std::exchange(state_.before_first_delta_rule, {}))
      check(*rule);
  }
  state_.health.Update(std::visit(
      [&]<typename Typed>(const Typed& typed) {
        if constexpr (kCanAddFp8Output<Typed>) {
          if (typed.fp8.present() && !FusesFp8Output(typed, state_)) {
            RunUnfused(typed, [&](const Op& plain) { Run(plain); });
            return absl::OkStatus();
          }
        }
        if constexpr (std::is_same_v<Typed, MatMul>) {
          return state_.matmul->Run(typed, queue_);
        } else if constexpr (std::is_same_v<Typed, GroupedMatMul> ||
                             std::is_same_v<Typed, GroupedWeightGradient>) {
          return state_.grouped.Run(typed, queue_);
        } else if constexpr (std::is_same_v<Typed, AttentionForward> ||
                             std::is_same_v<Typed, AttentionBackward>) {
          return state_.attention->Run(typed, queue_);
        } else if constexpr (requires { RunOnTensorCores(typed, queue_); }) {
          return StatusOf(state_.dropout_on_tensor_cores
                              ? RunOnTensorCores(typed, queue_)
                              : cuda::Run(typed, queue_),
                          NameOf(op));
        } else if constexpr (requires { RunInChunks(typed, queue_); }) {
          return StatusOf(state_.delta_rule_on_tensor_cores
                              ? RunInChunks(typed, queue_)
                              : cuda::Run(typed, queue_),
                          NameOf(op));
        } else {
          return StatusOf(cuda::Run(typed, queue_), NameOf(op));
        }
      },
      op));
}

void CudaStream::Copy(const void* from, void* to, int64_t bytes) {
  if (bytes == 0) return;
  // With pageable memory CUDA would do the waiting, which nothing could abort.
  if (!state_.Allocated(from) || !state_.Allocated(to))
    Synchronize().IgnoreError();
  if (!state_.health.ok()) return;
  state_.health.Update(
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native()), "A copy");
}

void CudaStream::Call(std::function<absl::Status()> function) {
  if (!state_.health.ok()) return;
  std::function<void()>& call = host_calls_.emplace_back(
      [&health = state_.health, function = std::move(function)] {
        if (health.ok()) health.Update(function());
      });
  state_.health.Update(
      cudaLaunchHostFunc(
          native(),
          [](void* data) { (*static_cast<std::function<void()>*>(data))(); },
          &call),
      "A host call");
}

void CudaStream::Record(Event& event) {
  if (!state_.health.ok()) return;
  auto& ours = static_cast<CudaEvent&>(event);
  ours.capture_ = state_.capture;
  // A capture keeps an ordinary record only as an edge, which has no time.
  const bool as_node = ours.timed_ && state_.capture != 0;
  state_.health.Update(
      cudaEventRecordWithFlags(
          ours.event_, native(),
          as_node ? cudaEventRecordExternal : cudaEventRecordDefault),
      "Recording an event");
}

void CudaStream::Wait(const Event& event) {
  const auto& ours = static_cast<const CudaEvent&>(event);
  // CUDA refuses a wait across a capture's edge, and Capture needs none.
  if (ours.capture_ != state_.capture || !state_.health.ok()) return;
  state_.health.Update(cudaStreamWaitEvent(native(), ours.event_, 0),
                       "Waiting for an event");
}

absl::Status CudaStream::Synchronize() {
  EndPhase();
  RETURN_IF_ERROR(state_.health.Await([&] {
    const cudaError_t error = cudaStreamQuery(native());
    return error != cudaErrorNotReady &&
           state_.health.Update(error, "Queued work");
  }));
  host_calls_.clear();
  return absl::OkStatus();
}

void CudaStream::BeginPhase(const char* name) {
  EndPhase();
  nvtxEventAttributes_t range{.version = NVTX_VERSION,
                              .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                              .messageType = NVTX_MESSAGE_TYPE_ASCII,
                              .message = {.ascii = name}};
  nvtxDomainRangePushEx(phases_, &range);
  in_phase_ = true;
}

void CudaStream::EndPhase() {
  if (std::exchange(in_phase_, false)) nvtxDomainRangePop(phases_);
}

}  // namespace lockstep::cuda
