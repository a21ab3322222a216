#include "comm/bucket_reducer.h"

namespace lockstep {

BucketReducer::BucketReducer(CommunicationLane& lane,
                             std::vector<GradientBucket> buckets,
                             Options options)
    : lane_(lane), buckets_(std::move(buckets)), options_(options) {
  while (reduced_.size() < buckets_.size())
    reduced_.push_back(&lane.NewEvent());
}

void BucketReducer::BeginPass(bool last) {
  last_pass_ = last;
  claimed_ = -1;
  finished_ = 0;
}

void BucketReducer::BeforeWrite(int bucket) {
  if (buckets_[bucket].follows < 0 || bucket == claimed_) return;
  claimed_ = bucket;
  lane_.AwaitEvent(*reduced_[buckets_[bucket].follows]);
}

void BucketReducer::Finished(int count) {
  if (lane_.communicator().size() == 1) return;
  for (; finished_ < count; ++finished_) {
    if (!last_pass_ && buckets_[finished_].follows < 0) continue;
    lane_.FollowCompute();
    lane_.stream().BeginPhase("reduce gradients");
    Reduce(finished_);
    lane_.stream().EndPhase();
    lane_.stream().Record(*reduced_[finished_]);
    if (!options_.overlap) lane_.AwaitEvent(*reduced_[finished_]);
  }
}

void BucketReducer::EndPass() {
  Finished(static_cast<int>(buckets_.size()));
  if (last_pass_) lane_.AwaitAll();
}

void BucketReducer::Reduce(int index) {
  const auto& [local, sum, follows] = buckets_[index];
  Stream& stream = lane_.stream();
  Communicator& communicator = lane_.communicator();

  const bool narrow = options_.narrow.present();
  const Tensor wire = narrow ? options_.narrow.Cols({0, local.cols}) : local;
  if (narrow) stream.Run(Convert{local, wire});

  if (sum.cols == local.cols) {
    communicator.AllReduce(wire, stream);
    if (narrow) stream.Run(Convert{wire, sum});
    return;
  }
  communicator.ReduceScatter(wire, stream);
  const Range own =
      EvenPart(local.cols, communicator.size(), communicator.rank());
  if (sum.data == local.Cols(own).data) {
    if (narrow) stream.Run(Convert{wire.Cols(own), sum});
    stream.Run(Zero{local.Cols({0, own.begin})});
    stream.Run(Zero{local.Cols({own.end, local.cols})});
  } else {
    stream.Run(AddRows{wire.Cols(own), sum});
    stream.Run(Zero{local});
  }
}

}  // namespace lockstep
