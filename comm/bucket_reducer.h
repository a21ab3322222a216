#pragma once

#include <span>
#include <vector>

#include "comm/communication_lane.h"

namespace lockstep {

struct GradientBucket {
  // Where backward puts this rank's gradients.
  Tensor local;
  // The parts of `local` that backward only adds to, and its padding. They are
  // cleared for it. Its first write to any other part replaces what was there.
  std::vector<Tensor> cleared_parts;
  // Where the sum over ranks ends up: `local` itself, this rank's part of
  // `local`, or a buffer of its own for that part.
  Tensor sum;
  // The parts of `sum` whose squares this rank adds to the gradient's norm.
  std::vector<Tensor> norm_parts;
  // The bucket that last used any of `local`'s memory, if buckets take turns in
  // it. Such a bucket is reduced in every pass, and not only the last.
  int follows = -1;
};

// Sums gradient buckets across ranks while backward is still running, and
// measures each as it arrives. A step is one or more passes, each of them
// BeginPass, then BeforeWrite and Finished in bucket order, then EndPass. All
// ranks make the same number of passes. A pass writes all buckets or none. No
// step depends on what an earlier one left in them.
// Ownership: borrows the lane, the stream and the tensors.
// Errors: appear on the compute stream.
class BucketReducer {
 public:
  struct Options {
    bool overlap = true;
    // If present, wider gradients travel in this buffer, rounded to its type.
    Tensor narrow;
  };

  BucketReducer(CommunicationLane& lane, Stream& compute,
                std::vector<GradientBucket> buckets, Options options);

  // Only the last pass has `squares`, to which it adds this rank's share of the
  // summed gradients' squares.
  void BeginPass(double* squares);
  // Holds computation until the bucket's memory is free.
  void BeforeWrite(int bucket);
  // Whether this write to `part` of the bucket is its first since it was sent.
  bool IsFirstWrite(int bucket, const Tensor& part);
  // This pass writes no more to the first `count` buckets.
  void Finished(int count);
  // After the last pass, later computation sees the sums and the squares.
  void EndPass();

 private:
  struct Progress {
    Event* reduced = nullptr;
    // These two are since it was last finished for good, or sent.
    bool claimed = false;
    std::vector<const std::byte*> replaced_parts;
  };

  bool last_pass() const { return squares_ != nullptr; }
  void Claim(int index, std::span<const Tensor> cleared_parts);
  void Send(int index);
  void Reduce(int index);
  void ReduceAcrossGroups(int index);
  Tensor ToWire(const Tensor& gradients, int index);
  void AddSquares(const GradientBucket& bucket, Stream& stream);

  CommunicationLane& lane_;
  Stream& compute_;
  std::vector<GradientBucket> buckets_;
  Options options_;
  std::vector<Progress> progress_;
  double* squares_ = nullptr;
  bool first_pass_ = true;
  int finished_ = 0;
};

}  // namespace lockstep
