#include "config/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "config/foreign_keys.h"
#include "config/spec_fields.h"
#include "config/yaml_document.h"
#include "config/yaml_struct.h"

namespace lockstep {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using YamlKind = YamlNode::Kind;

constexpr int64_t kMaxJobFileBytes = 1 << 20;
constexpr size_t kMostUnknownKeys = 200;
constexpr const char* kIsListKey = "lockstep/one-error-a-line";

std::string Join(const std::string& parent, const std::string& name) {
  return parent.empty() ? name : parent + "." + name;
}

// The dotted key of a field called `name` anywhere under `type`, or "".
std::string FindKey(const Descriptor& type, const std::string& name) {
  if (type.FindFieldByName(name) != nullptr) return name;
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    if (field.message_type() == nullptr || field.is_repeated() ||
        HasFreeKeys(field))
      continue;
    const std::string key = FindKey(*field.message_type(), name);
    if (!key.empty()) return Join(field.name(), key);
  }
  return "";
}

// As a slip of the fingers leaves two names: the same but for one part.
bool LookAlike(const std::string& a, const std::string& b) {
  const auto alike_at_ends =
      (std::ranges::mismatch(a, b).in1 - a.begin()) +
      (std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first -
       a.rbegin());
  return 2 * alike_at_ends >= std::min(std::ssize(a), std::ssize(b));
}

// What to do about `name`, which `type` does not have.
std::string AdviseOnKey(const Descriptor& type, const std::string& parent,
                        const std::string& name) {
  if (type.IsReservedName(name))
    return "It was removed, so delete it. CHANGELOG.md has the upgrade step.";
  if (KeysWithNoEquivalent().contains(name))
    return KeysWithNoEquivalent().at(name) + ". Remove it.";
  if (ForeignKeys().contains(name))
    return fmt::format("The nearest is {}.", ForeignKeys().at(name));

  std::vector<std::string> names;
  names.reserve(type.field_count());
  for (int i = 0; i < type.field_count(); ++i)
    names.push_back(type.field(i)->name());
  const std::string typed = name.substr(0, 100);
  const std::string sibling = NearestWord(typed, names);
  const std::string elsewhere = FindKey(*v1::JobSpec::descriptor(), name);
  if (elsewhere.empty() && !LookAlike(typed, sibling))
    return "docs/job-file.md lists them all.";
  // A name that is cut short is likelier than the wrong section.
  return fmt::format("The nearest is {}.",
                     elsewhere.empty() || sibling.starts_with(typed)
                         ? Join(parent, sibling)
                         : elsewhere);
}

const v1::JobKey& RulesOf(const FieldDescriptor& field) {
  return field.options().GetExtension(v1::job_key);
}

bool HoldsPath(const FieldDescriptor& field, const std::string& value) {
  return RulesOf(field).is_path() &&
         std::ranges::count(RulesOf(field).built_in(), value) == 0;
}

// Before any key of the mapping is read, so that one which names two
// alternatives is still refused.
void ClearAlternatives(const YamlNode& mapping, Message& message) {
  const Descriptor& type = *message.GetDescriptor();
  for (size_t i = 0; i < mapping.children.size(); i += 2) {
    const FieldDescriptor* field =
        type.FindFieldByName(mapping.children[i]->text);
    const YamlNode& value = *mapping.children[i + 1];
    const bool turns_off =
        value.children.empty() && (value.text.empty() || value.text == "0" ||
                                   value.kind == YamlKind::kNull);
    if (field == nullptr || turns_off) continue;
    for (const std::string& other : RulesOf(*field).replaces())
      message.GetReflection()->ClearField(&message,
                                          type.FindFieldByName(other));
  }
}

// Copies YAML from one source, a file or an override, into a message.
class YamlReader {
 public:
  struct Source {
    std::string name;
    bool has_lines = false;
    std::string folder;  // Relative paths start here.
  };

  YamlReader(Source source, std::map<std::string, std::string>& places)
      : source_(std::move(source)), places_(places) {}

  absl::StatusOr<YamlNode> Parse(const std::string& text) const {
    return ParseYamlDocument(text, [this](int line) { return Place(line); });
  }

  // Unknown keys come first, and together: another trainer's file has dozens.
  absl::Status ReadJob(const YamlNode& root, v1::JobSpec& spec) {
    std::vector<std::string> errors;
    ListUnknownKeys(root, "", *v1::JobSpec::descriptor(), errors);
    if (errors.empty()) return ReadMessage(root, "", spec);
    for (std::string& error : errors) error = OneLine(error);
    absl::Status status = InvalidArgument("{}", absl::StrJoin(errors, "\n"));
    status.SetPayload(kIsListKey, absl::Cord());
    return status;
  }

 private:
  void ListUnknownKeys(const YamlNode& node, const std::string& key,
                       const Descriptor& type,
                       std::vector<std::string>& errors) const {
    if (node.kind != YamlKind::kMapping) return;
    for (size_t i = 0;
         i < node.children.size() && errors.size() < kMostUnknownKeys; i += 2) {
      const std::string& name = node.children[i]->text;
      const YamlNode& value = *node.children[i + 1];
      const FieldDescriptor* field = type.FindFieldByName(name);
      if (field == nullptr) {
        errors.push_back(fmt::format(
            "{}: {} is not a job key. {}", Place(node.children[i]->line),
            Excerpt(Join(key, name), 100), AdviseOnKey(type, key, name)));
        continue;
      }
      if (field->message_type() == nullptr || HasFreeKeys(*field)) continue;
      const bool is_list = value.kind == YamlKind::kSequence;
      for (size_t item = 0; item < (is_list ? value.children.size() : 1);
           ++item) {
        ListUnknownKeys(
            is_list ? *value.children[item] : value,
            Join(key, name) +
                (field->is_repeated() ? fmt::format("[{}]", item) : ""),
            *field->message_type(), errors);
      }
    }
  }

  // All of its keys are known.
  absl::Status ReadMessage(const YamlNode& node, const std::string& key,
                           Message& message) {
    const Descriptor& type = *message.GetDescriptor();
    if (node.kind == YamlKind::kScalar &&
        RulesOf(*type.field(0)).is_shorthand())
      return ReadField(node, Place(node.line), key, *type.field(0), message);
    if (node.kind != YamlKind::kMapping) {
      return InvalidArgument(
          "{}: {} must be a mapping, with keys such as `{}:`.",
          Place(node.line), key.empty() ? "a job" : key, type.field(0)->name());
    }
    if (!source_.has_lines) ClearAlternatives(node, message);
    std::set<std::string> seen;
    for (size_t i = 0; i < node.children.size(); i += 2) {
      const std::string& name = node.children[i]->text;
      const std::string place = Place(node.children[i]->line);
      const FieldDescriptor* field = type.FindFieldByName(name);
      if (!seen.insert(name).second) {
        return InvalidArgument("{}: {} is given twice, first at {}. Keep one.",
                               place, Join(key, name),
                               places_[Join(key, name)]);
      }
      RETURN_IF_ERROR(ReadField(*node.children[i + 1], place, Join(key, name),
                                *field, message));
    }
    return absl::OkStatus();
  }

  std::string Place(int line) const {
    return source_.has_lines ? fmt::format("{}:{}", source_.name, line)
                             : source_.name;
  }

  absl::Status ReadField(const YamlNode& node, const std::string& place,
                         const std::string& key, const FieldDescriptor& field,
                         Message& message) {
    const auto& reflection = *message.GetReflection();
    const bool section =
        field.message_type() != nullptr && !field.is_repeated();
    // An override passes through its section without becoming the section's
    // place.
    if (!section || source_.has_lines) places_[key] = place;
    if (node.kind == YamlKind::kNull || !section)
      reflection.ClearField(&message, &field);
    if (node.kind == YamlKind::kNull) return absl::OkStatus();
    if (HasFreeKeys(field)) {
      const absl::Status merged = MergeIntoStruct(
          node, static_cast<google::protobuf::Struct&>(
                    *reflection.MutableMessage(&message, &field)));
      return merged.ok()
                 ? merged
                 : InvalidArgument("{}: {} {}", place, key, MessageOf(merged));
    }
    if (section)
      return ReadMessage(node, key,
                         *reflection.MutableMessage(&message, &field));
    if (field.is_repeated()) return ReadList(node, key, field, message);
    if (node.kind != YamlKind::kScalar) {
      return InvalidArgument(
          "{}: {} must be one value, not a list or a mapping.", place, key);
    }
    const std::string& text = node.text;
    const absl::Status set = SetScalar(
        message, field, HoldsPath(field, text) ? Absolute(text) : text);
    return set.ok() ? set
                    : InvalidArgument("{}: {} {}", place, key, MessageOf(set));
  }

  // A single item stands for a list of one.
  absl::Status ReadList(const YamlNode& node, const std::string& key,
                        const FieldDescriptor& field, Message& message) {
    const std::vector<YamlNode::Pointer> items =
        node.kind == YamlKind::kSequence
            ? node.children
            : std::vector{std::make_shared<const YamlNode>(node)};
    for (size_t i = 0; i < items.size(); ++i) {
      const std::string item_key = fmt::format("{}[{}]", key, i);
      std::erase_if(places_, [&](const auto& entry) {
        return entry.first.starts_with(item_key);
      });
      places_[item_key] = Place(items[i]->line);
      const auto& reflection = *message.GetReflection();
      if (field.message_type() != nullptr) {
        RETURN_IF_ERROR(ReadMessage(*items[i], item_key,
                                    *reflection.AddMessage(&message, &field)));
        continue;
      }
      const std::string& text = items[i]->text;
      if (items[i]->kind != YamlKind::kScalar || RepairUtf8(text) != text)
        return InvalidArgument("{}: {} must be UTF-8 text. Put it in quotes.",
                               places_[item_key], item_key);
      reflection.AddString(&message, &field, text);
    }
    return absl::OkStatus();
  }

  std::string Absolute(const std::string& path) const {
    if (path.empty()) return path;
    const char* home = std::getenv("HOME");
    if (path.starts_with("~/") && home != nullptr)
      return AbsolutePath(JoinPath(home, path.substr(2)));
    return AbsolutePath(JoinPath(source_.folder, path));
  }

  Source source_;
  std::map<std::string, std::string>& places_;
};

}  // namespace

absl::Status JobFile::Override(const std::string& flag,
                               const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    return InvalidArgument(
        "--set {} has no value. Write it as in --set training.steps=100.",
        assignment);
  }
  YamlReader reader(
      {.name = flag + " " + assignment, .folder = AbsolutePath(".")}, places_);
  // A plain value is taken as typed, or YAML would misread "*.txt" and "run
  // #3".
  const std::string value = assignment.substr(equals + 1);
  const bool is_yaml =
      value.empty() || value == "null" || value.find_first_of("{[\"'") == 0;
  const auto scalar = [](const std::string& text) {
    return YamlNode{YamlKind::kScalar, text};
  };
  ASSIGN_OR_RETURN(YamlNode node,
                   is_yaml ? reader.Parse(value) : scalar(value));
  std::vector<std::string> names =
      absl::StrSplit(assignment.substr(0, equals), '.');
  for (; !names.empty(); names.pop_back()) {
    node = {.kind = YamlKind::kMapping,
            .children = {std::make_shared<const YamlNode>(scalar(names.back())),
                         std::make_shared<const YamlNode>(node)}};
  }
  return reader.ReadJob(node, spec_);
}

absl::StatusOr<JobFile> JobFile::Read(
    const std::string& path, const std::vector<std::string>& overrides) {
  const auto text = ReadTextFile(path, kMaxJobFileBytes, Pipes::kAllowed);
  if (!text.ok()) return InvalidArgument("{}", MessageOf(text.status()));
  JobFile file;
  file.path_ = path;
  YamlReader reader(
      {.name = path, .has_lines = true, .folder = ParentFolder(path)},
      file.places_);
  ASSIGN_OR_RETURN(const YamlNode root, reader.Parse(*text));
  if (root.kind == YamlKind::kNull && overrides.empty()) {
    return InvalidArgument(
        "{} is empty. A job needs model, data.train, training.steps and "
        "output_dir.",
        path);
  }
  if (root.kind != YamlKind::kNull)
    RETURN_IF_ERROR(reader.ReadJob(root, file.spec_));
  for (const std::string& assignment : overrides) {
    RETURN_IF_ERROR(file.Override("--set", assignment));
  }
  return file;
}

std::vector<std::string> ErrorsListedIn(const absl::Status& status) {
  if (!status.GetPayload(kIsListKey)) return {MessageOf(status)};
  return absl::StrSplit(status.message(), '\n');
}

absl::Status JobFile::Locate(const absl::Status& error) const {
  const std::string message = MessageOf(error);
  std::string key = message.substr(0, message.find_first_of(" :"));
  // A key that was left to its default is reported at its section.
  while (!key.empty() && !places_.contains(key)) {
    const size_t cut = key.find_last_of(".[");
    key.resize(cut == std::string::npos ? 0 : cut);
  }
  return WithContext(key.empty() ? path_ : places_.at(key), error);
}

}  // namespace lockstep
