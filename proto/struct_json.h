#pragma once

#include <google/protobuf/struct.pb.h>

#include <string>

namespace lockstep {

// With sorted keys, and whole numbers as integers: a Struct has only doubles.
// It is the same in every release, since a job's identity holds it.
std::string StructAsJson(const google::protobuf::Struct& object);

}  // namespace lockstep
