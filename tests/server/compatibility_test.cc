// Holds the protos to each release's, whose descriptors tests/stored/api keeps.
#include <google/protobuf/descriptor.pb.h>

#include <map>

#include "base/file.h"
#include "lockstep/internal/cluster_state.pb.h"
#include "lockstep/internal/storage.pb.h"
#include "lockstep/v1/job_service.pb.h"
#include "lockstep/v1/plan.pb.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

namespace pb = google::protobuf;

// All that a client's generated code or JSON depends on, by full name.
using Promises = std::map<std::string, std::string>;

template <typename Scope>
void ListEnums(const std::string& prefix, const Scope& scope,
               Promises& promises) {
  for (const pb::EnumDescriptorProto& type : scope.enum_type()) {
    for (const pb::EnumValueDescriptorProto& value : type.value())
      promises[prefix + type.name() + "." + value.name()] =
          std::to_string(value.number());
  }
}

void ListMessage(const std::string& prefix, const pb::DescriptorProto& message,
                 Promises& promises) {
  const std::string scope = prefix + message.name() + ".";
  for (const pb::FieldDescriptorProto& field : message.field()) {
    // Files still open if a stored field keeps its former name as its JSON
    // name. The JSON names that protoc makes up have no underscore.
    const bool was_renamed = scope.starts_with("lockstep.internal.") &&
                             field.json_name().find('_') != std::string::npos;
    promises[scope + (was_renamed ? field.json_name() : field.name())] =
        fmt::format("number {}, label {}, type {} {}, oneof {}", field.number(),
                    int{field.label()}, int{field.type()}, field.type_name(),
                    field.has_oneof_index()
                        ? message.oneof_decl(field.oneof_index()).name()
                        : "none");
  }
  ListEnums(scope, message, promises);
  for (const pb::DescriptorProto& nested : message.nested_type())
    ListMessage(scope, nested, promises);
}

Promises PromisesOf(const pb::FileDescriptorProto& file) {
  const std::string prefix = file.package() + ".";
  Promises promises;
  ListEnums(prefix, file, promises);
  for (const pb::DescriptorProto& message : file.message_type())
    ListMessage(prefix, message, promises);
  for (const pb::ServiceDescriptorProto& service : file.service()) {
    for (const pb::MethodDescriptorProto& method : service.method()) {
      promises[prefix + service.name() + "." + method.name()] = fmt::format(
          "{} {} -> {} {}", method.client_streaming(), method.input_type(),
          method.server_streaming(), method.output_type());
    }
  }
  return promises;
}

// CHANGELOG.md has the upgrade step for each.
bool WasRemovedOnPurpose(const std::string& name) {
  return name == "lockstep.v1.TuningSpec.measure_buckets" ||
         name.starts_with("lockstep.internal.BucketChoices.");
}

TEST(Protos, KeepEveryNameNumberAndTypeThatWasReleased) {
  // Naming one message of each file links it in.
  const pb::DescriptorPool& pool = *v1::Plan::descriptor()->file()->pool();
  v1::ListJobsRequest::descriptor();
  internal::OutputRecord::descriptor();
  internal::StoredJob::descriptor();
  int checked = 0;
  const std::string folder = SourcePath("tests/stored/api");
  for (const std::string& release : ValueOf(ListFolder(folder))) {
    pb::FileDescriptorSet released;
    ASSERT_TRUE(released.ParseFromString(Contents(JoinPath(folder, release))));
    for (const pb::FileDescriptorProto& old : released.file()) {
      const pb::FileDescriptor* current = pool.FindFileByName(old.name());
      ASSERT_NE(current, nullptr) << old.name();
      pb::FileDescriptorProto now;
      current->CopyTo(&now);
      Promises kept = PromisesOf(now);
      for (const auto& [name, promise] : PromisesOf(old)) {
        EXPECT_EQ(kept[name], WasRemovedOnPurpose(name) ? "" : promise)
            << name << " has changed since " << release;
        ++checked;
      }
    }
  }
  EXPECT_GT(checked, 200);
}

}  // namespace
}  // namespace lockstep
