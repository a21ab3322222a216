// What follows from a job's models together: its own, and any teacher.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The job's own comes first.
inline std::vector<const v1::ModelShape*> ShapesOf(const v1::ResolvedJob& job) {
  if (!job.has_teacher()) return {&job.shape()};
  return {&job.shape(), &job.teacher().shape()};
}

inline int MostPositionsOf(const v1::ResolvedJob& job) {
  return std::min(job.shape().max_positions(),
                  ShapesOf(job).back()->max_positions());
}

// The data's ids must be below it.
inline int SharedVocabSizeOf(const v1::ResolvedJob& job) {
  return std::min(job.shape().vocab_size(), ShapesOf(job).back()->vocab_size());
}

// For planning. It leaves out the lists of files, which can be long.
inline v1::ResolvedJob SameModelsWith(const v1::ResolvedJob& job,
                                      const v1::JobSpec& spec) {
  v1::ResolvedJob other;
  *other.mutable_spec() = spec;
  *other.mutable_shape() = job.shape();
  if (job.has_teacher()) *other.mutable_teacher() = job.teacher();
  return other;
}

}  // namespace lockstep
