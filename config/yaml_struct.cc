#include "config/yaml_struct.h"

#include <set>

#include "base/json.h"
#include "base/text.h"
#include "config/spec_fields.h"

namespace lockstep {
namespace {

class StructBuilder {
 public:
  absl::Status AddEntries(const YamlNode& mapping,
                          google::protobuf::Struct& object) {
    std::set<std::string> seen;
    for (size_t i = 0; i < mapping.children.size(); i += 2) {
      const YamlNode& key = *mapping.children[i];
      RETURN_IF_ERROR(Admit(key));
      if (key.kind != YamlNode::Kind::kScalar)
        return InvalidArgument("has a key that is not text.");
      if (!seen.insert(key.text).second)
        return InvalidArgument("has {} twice. Keep one.", Excerpt(key.text));
      RETURN_IF_ERROR(Fill(*mapping.children[i + 1],
                           (*object.mutable_fields())[key.text] = {}));
    }
    return absl::OkStatus();
  }

 private:
  // Aliases let a short file stand for any amount.
  absl::Status Admit(const YamlNode& node) {
    constexpr size_t kMaxBytes = 1 << 20;
    bytes_ += node.text.size() + sizeof(google::protobuf::Value);
    if (bytes_ > kMaxBytes)
      return InvalidArgument("is over the limit of 1 MiB.");
    if (RepairUtf8(node.text) != node.text)
      return InvalidArgument("must be UTF-8 text.");
    return absl::OkStatus();
  }

  absl::Status Fill(const YamlNode& node, google::protobuf::Value& value) {
    RETURN_IF_ERROR(Admit(node));
    if (node.kind == YamlNode::Kind::kMapping)
      return AddEntries(node, *value.mutable_struct_value());
    if (node.kind == YamlNode::Kind::kSequence) {
      google::protobuf::ListValue& list = *value.mutable_list_value();
      for (const YamlNode::Pointer& item : node.children)
        RETURN_IF_ERROR(Fill(*item, *list.add_values()));
    } else if (node.kind == YamlNode::Kind::kNull) {
      value.set_null_value(google::protobuf::NULL_VALUE);
    } else {
      FillScalar(node, value);
    }
    return absl::OkStatus();
  }

  static void FillScalar(const YamlNode& node, google::protobuf::Value& value) {
    value.set_string_value(node.text);
    if (node.is_quoted) return;
    if (const std::optional<bool> truth = ParseTruth(node.text))
      return value.set_bool_value(*truth);
    // JSON's numbers, so that 007 and 12:30 stay text.
    const Json number =
        Json::parse(node.text, nullptr, /*allow_exceptions=*/false);
    if (number.is_number()) value.set_number_value(number.get<double>());
  }

  size_t bytes_ = 0;
};

}  // namespace

absl::Status MergeIntoStruct(const YamlNode& mapping,
                             google::protobuf::Struct& object) {
  if (mapping.kind != YamlNode::Kind::kMapping)
    return InvalidArgument(
        "must be a mapping, such as {{enable_thinking: false}}.");
  RETURN_IF_ERROR(StructBuilder().AddEntries(mapping, object));
  for (size_t i = 0; i < mapping.children.size(); i += 2) {
    if (mapping.children[i + 1]->kind == YamlNode::Kind::kNull)
      object.mutable_fields()->erase(mapping.children[i]->text);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
