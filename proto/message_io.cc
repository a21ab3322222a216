#include "proto/message_io.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/json_util.h>

#include <cstring>

#include "base/file.h"
#include "base/logging.h"

namespace lockstep {
namespace {

namespace util = google::protobuf::util;

constexpr std::string_view kPeer = "a worker's control socket";

}  // namespace

std::string ToJson(const google::protobuf::Message& message,
                   JsonLayout layout) {
  util::JsonPrintOptions options;
  options.add_whitespace = layout == JsonLayout::kIndented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto status = util::MessageToJsonString(message, &json, options);
  if (!status.ok()) Crash(status.ToString());
  if (!json.ends_with('\n')) json += '\n';
  return json;
}

absl::Status FromJson(const std::string& json,
                      google::protobuf::Message& message) {
  util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (util::JsonStringToMessage(json, &message, options).ok())
    return absl::OkStatus();
  return DataLoss("it is not the JSON that Lockstep wrote");
}

std::string SerializeCanonically(const google::protobuf::Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    message.SerializeToCodedStream(&stream);
  }
  return bytes;
}

absl::Status SendMessage(int fd, const google::protobuf::Message& message) {
  const std::string body = message.SerializeAsString();
  const auto size = static_cast<uint32_t>(body.size());
  return WriteAll(
      fd,
      std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + body,
      kPeer);
}

bool ReceiveMessage(int fd, google::protobuf::Message& message) {
  uint32_t size = 0;
  const auto header = ReadUpTo(fd, sizeof(size), kPeer);
  if (!header.ok() || header->size() != sizeof(size)) return false;
  std::memcpy(&size, header->data(), sizeof(size));
  const auto body = ReadUpTo(fd, size, kPeer);
  return body.ok() && body->size() == size && message.ParseFromString(*body);
}

}  // namespace lockstep
