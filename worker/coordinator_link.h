#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/communicator.h"
#include "lockstep/internal/worker_report.pb.h"

namespace lockstep {

// A worker's line to the coordinator, through its agent. A thread of its own
// sends the reports, so that no step waits for either, and with them the
// worker's progress. The process dies with its agent from here on, even while
// it is stopped. Threading: any thread may call any method, but only one may
// call Get, Poll, TakeTraceRequests and AwaitRolloutChunk.
class CoordinatorLink final : public Rendezvous {
 public:
  explicit CoordinatorLink(bool on_gpu);
  ~CoordinatorLink() override { Close(); }

  // Gives what is queued a moment to leave. Later reports are dropped.
  void Close();

  absl::Status Put(const std::string& key, const std::string& value) override;
  // Waits for as long as the attempt lives, since another rank may be
  // downloading a model or tokenizing a corpus.
  // Errors: UNAVAILABLE once it is abandoned or asked to stop.
  absl::StatusOr<std::string> Get(const std::string& key) override;

  // Whether the gang has been given up.
  static bool Abandoned();

  // Those that have arrived since the last call. It does not wait.
  std::vector<internal::TraceRequest> TakeTraceRequests();
  // Takes in what has arrived unasked, without waiting.
  void Poll();
  // The last that was taken in, if any has come since the task.
  std::optional<internal::NeededOutputs> needed_outputs();

  // Rank 0 gets a chunk for each request, once a caller has sent the step. The
  // others then get an empty one. None if the deadline passes first.
  // Errors: UNAVAILABLE once the attempt is abandoned.
  absl::StatusOr<std::optional<internal::RolloutChunk>> AwaitRolloutChunk(
      std::chrono::steady_clock::time_point deadline);
  void RequestRollouts(const internal::RolloutRequest& request);
  void ReportAnswer(const internal::StepAnswer& answer);
  void ReportIdle();

  void ReportReady(int step, int total_steps);
  void ReportSize(const v1::JobSpec& sized);
  void ReportFolder(const std::string& folder_id);
  void ReportStep(const v1::StepMetrics& metrics);
  void ReportCheckpoint(int step);
  void ReportLateValidation(double loss);
  void ReportBest(int step, double loss);
  void ReportTrace(internal::RankTrace trace);
  // For the job's owner. It is logged too.
  void Notify(const std::string& text);
  // A notice that also stays in the job's status.
  void Warn(const std::string& text);

  void Enter(internal::Progress::Phase phase);
  void BeginBatch();
  void NoteStepSeconds(double seconds);

 private:
  // What the kernel has counted of this process's work.
  struct Usage {
    double cpu_seconds = 0;
    int64_t pages = 0;  // Faulted in, read or written.
  };

  static Usage MeasureUsage();
  // Keeps `value` if it answers no Get, and says whether it did so.
  bool KeepIfUnasked(const internal::SharedValue& value);
  void Queue(internal::WorkerReport report);
  void Send();
  internal::WorkerReport NextBeat();

  const bool on_gpu_;
  std::vector<internal::TraceRequest> trace_requests_;
  std::optional<internal::RolloutChunk> rollout_chunk_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<internal::WorkerReport> queue_;
  internal::Progress progress_;
  std::optional<internal::NeededOutputs> needed_outputs_;
  Usage usage_;
  int64_t s3_activity_ = 0;
  bool closing_ = false;
  bool sent_all_ = false;
  std::jthread sender_;
};

}  // namespace lockstep
