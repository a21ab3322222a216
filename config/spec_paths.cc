#include "config/spec_paths.h"

#include <algorithm>
#include <functional>

#include "lockstep/v1/job_key.pb.h"

namespace lockstep {
namespace {

// `visit` may change the path.
void VisitPaths(google::protobuf::Message& message, const std::string& prefix,
                const std::function<void(SpecPath&)>& visit) {
  const auto& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    const std::string key = prefix + field->name();
    const v1::JobKey& rules = field->options().GetExtension(v1::job_key);
    if (rules.is_path()) {
      SpecPath found{key, reflection.GetString(message, field)};
      if (std::ranges::count(rules.built_in(), found.path) > 0) continue;
      visit(found);
      reflection.SetString(&message, field, std::move(found.path));
    } else if (field->message_type() == nullptr ||
               field->message_type()->file() != field->file()) {
      continue;
    } else if (!field->is_repeated()) {
      VisitPaths(*reflection.MutableMessage(&message, field), key + ".", visit);
    } else {
      for (int i = 0; i < reflection.FieldSize(message, field); ++i)
        VisitPaths(*reflection.MutableRepeatedMessage(&message, field, i),
                   key + ".", visit);
    }
  }
}

}  // namespace

std::vector<SpecPath> PathsIn(const v1::JobSpec& spec) {
  std::vector<SpecPath> paths;
  v1::JobSpec copy = spec;
  VisitPaths(copy, "", [&](const SpecPath& found) { paths.push_back(found); });
  return paths;
}

void ReplacePaths(const std::vector<SpecPath>& paths, v1::JobSpec& spec) {
  size_t next = 0;
  VisitPaths(spec, "", [&](SpecPath& found) { found = paths.at(next++); });
}

}  // namespace lockstep
