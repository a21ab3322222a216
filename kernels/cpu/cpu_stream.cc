#include "kernels/cpu/cpu_stream.h"

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/op_check.h"

namespace lockstep::cpu {
namespace {

// Records are numbered, so that a wait is not confused by a later one.
class CpuEvent final : public Event {
 public:
  double SecondsSince(const Event& earlier) const override {
    return std::chrono::duration<double>(
               Time() - static_cast<const CpuEvent&>(earlier).Time())
        .count();
  }

  int64_t NextRecord() { return ++last_queued_; }
  int64_t last_queued() const { return last_queued_; }

  void Reach(int64_t record, const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    last_reached_ = std::max(last_reached_, record);
    time_ = std::chrono::steady_clock::now();
    status_.Update(status);
    changed_.notify_all();
  }

  absl::Status WaitFor(int64_t record) const {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return last_reached_ >= record; });
    return status_;
  }

 private:
  std::chrono::steady_clock::time_point Time() const {
    const std::lock_guard lock(mutex_);
    return time_;
  }

  int64_t last_queued_ = 0;  // Only the queueing thread uses it.
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  int64_t last_reached_ = 0;
  std::chrono::steady_clock::time_point time_;
  absl::Status status_;
};

struct CopyWork {
  const void* from;
  void* to;
  int64_t bytes;
};
struct RecordWork {
  CpuEvent* event;
  int64_t record;
};
struct WaitWork {
  const CpuEvent* event;
  int64_t record;
};
using CallWork = std::function<absl::Status()>;
using Work = std::variant<CopyWork, Op, CallWork, RecordWork, WaitWork>;

class CpuStream final : public Stream {
 public:
  CpuStream(int threads, TileKernel bf16_kernel)
      : context_(threads, bf16_kernel), thread_([this] { Serve(); }) {}

  ~CpuStream() override {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    work_queued_.notify_one();
  }

  void Run(const Op& op) override { Push(op); }

  void Copy(const void* from, void* to, int64_t bytes) override {
    Push(CopyWork{from, to, bytes});
  }

  void Call(CallWork function) override { Push(std::move(function)); }

  void Record(Event& event) override {
    auto& ours = static_cast<CpuEvent&>(event);
    Push(RecordWork{&ours, ours.NextRecord()});
  }

  void Wait(const Event& event) override {
    const auto& ours = static_cast<const CpuEvent&>(event);
    Push(WaitWork{&ours, ours.last_queued()});
  }

  absl::Status Synchronize() override {
    std::unique_lock lock(mutex_);
    drained_.wait(lock, [&] { return finished_ == queued_; });
    return status_;
  }

 private:
  static constexpr int64_t kCapacity = 1024;

  void Push(Work work) {
    std::unique_lock lock(mutex_);
    if (queued_ - finished_ == kCapacity) {
      drained_.wait(lock, [&] { return queued_ - finished_ <= kCapacity / 2; });
    }
    ring_[queued_++ % kCapacity] = std::move(work);
    work_queued_.notify_one();
  }

  void Serve() {
    FlushSubnormalsToZero();
    std::unique_lock lock(mutex_);
    while (true) {
      work_queued_.wait(lock, [&] { return closing_ || finished_ < queued_; });
      if (finished_ == queued_) return;
      const Work& work = ring_[finished_ % kCapacity];
      lock.unlock();
      std::visit([this](const auto& typed) { Execute(typed); }, work);
      lock.lock();
      // Waking the caller after every op would take a core from the next one.
      const int64_t left = queued_ - ++finished_;
      if (left == 0 || left == kCapacity / 2) drained_.notify_one();
    }
  }

  void Execute(const Op& op) {
    status_.Update(CheckOp(op));
    if (status_.ok())
      std::visit([this](const auto& typed) { cpu::Run(typed, context_); }, op);
  }
  void Execute(const CopyWork& copy) {
    if (status_.ok()) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  void Execute(const CallWork& function) {
    if (status_.ok()) status_ = function();
  }
  void Execute(const RecordWork& work) {
    work.event->Reach(work.record, status_);
  }
  void Execute(const WaitWork& work) {
    status_.Update(work.event->WaitFor(work.record));
  }

  Context context_;
  absl::Status
      status_;  // The stream's thread owns it until the queue is empty.
  std::mutex mutex_;
  std::condition_variable work_queued_;
  std::condition_variable drained_;
  std::vector<Work> ring_{kCapacity};
  int64_t queued_ = 0;
  int64_t finished_ = 0;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Stream> CreateStream(int threads, TileKernel bf16_kernel) {
  return std::make_unique<CpuStream>(threads, bf16_kernel);
}

std::unique_ptr<Event> CreateEvent() { return std::make_unique<CpuEvent>(); }

}  // namespace lockstep::cpu
