// Messages as JSON, and over a file descriptor.
#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "base/status.h"

namespace lockstep {

// Where a worker finds the socket to the process that started it.
inline constexpr int kWorkerControlFd = 3;
// A training worker's second socket to it, for reports and shared values.
inline constexpr int kWorkerLinkFd = 4;

enum class JsonLayout { kOneLine, kIndented };

// With the proto's field names, and with fields that hold their default.
std::string ToJson(const google::protobuf::Message& message, JsonLayout layout);

// Unknown fields are ignored, so that a caller can read a newer format's
// version.
absl::Status FromJson(const std::string& json,
                      google::protobuf::Message& message);

// Equal messages give equal bytes, whatever the order of their maps.
std::string SerializeCanonically(const google::protobuf::Message& message);

// A length, then the message.
absl::Status SendMessage(int fd, const google::protobuf::Message& message);

// Whether a whole message came before the end of the stream.
bool ReceiveMessage(int fd, google::protobuf::Message& message);

}  // namespace lockstep
