#include "config/spec_fields.h"

#include <google/protobuf/text_format.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "proto/struct_json.h"

namespace lockstep {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

absl::Status Expected(const std::string& text, std::string_view what) {
  return InvalidArgument("is \"{}\", but must be {}.", Excerpt(text, 60), what);
}

// Also takes 1_000 and 1e5, as people write counts.
template <typename Integer>
bool ParseWhole(const std::string& text, Integer& value) {
  const std::string digits = absl::StrReplaceAll(text, {{"_", ""}});
  if (absl::SimpleAtoi(digits, &value)) return true;
  double real = 0;
  if (!absl::SimpleAtod(digits, &real) || real != std::floor(real) ||
      real < 0 || real > std::numeric_limits<int32_t>::max()) {
    return false;
  }
  // "1.000" is a thousand in much of the world.
  if (digits.find_first_of("eE") == std::string::npos &&
      digits.ends_with(".000"))
    return false;
  value = static_cast<Integer>(real);
  return true;
}

absl::Status SetEnum(Message& message, const FieldDescriptor& field,
                     const std::string& text) {
  std::vector<std::string> names;
  for (int i = 1; i < field.enum_type()->value_count(); ++i) {
    const auto* value = field.enum_type()->value(i);
    if (names.emplace_back(SpellEnum(*value)) == absl::AsciiStrToLower(text)) {
      message.GetReflection()->SetEnum(&message, &field, value);
      return absl::OkStatus();
    }
  }
  return Expected(text, ListAlternatives(names));
}

absl::Status SetBool(Message& message, const FieldDescriptor& field,
                     const std::string& text) {
  const std::optional<bool> truth = ParseTruth(text);
  if (!truth) return Expected(text, "true or false");
  message.GetReflection()->SetBool(&message, &field, *truth);
  return absl::OkStatus();
}

std::vector<const FieldDescriptor*> SetFields(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

// The indexes of a field's values; -1 stands for the only one.
std::vector<int> Indexes(const Message& message, const FieldDescriptor& field) {
  if (!field.is_repeated()) return {-1};
  std::vector<int> indexes(message.GetReflection()->FieldSize(message, &field));
  std::iota(indexes.begin(), indexes.end(), 0);
  return indexes;
}

const Message& Child(const Message& message, const FieldDescriptor& field,
                     int index) {
  return index < 0 ? message.GetReflection()->GetMessage(message, &field)
                   : message.GetReflection()->GetRepeatedMessage(message,
                                                                 &field, index);
}

std::string SpellValue(const Message& message, const FieldDescriptor& field,
                       int index) {
  const auto& reflection = *message.GetReflection();
  if (index < 0 && field.enum_type() != nullptr)
    return SpellEnum(*reflection.GetEnum(message, &field));
  if (index < 0 && field.type() == FieldDescriptor::TYPE_STRING)
    return reflection.GetString(message, &field);
  if (index < 0 && field.type() == FieldDescriptor::TYPE_DOUBLE) {
    return fmt::format("{}", reflection.GetDouble(message, &field));
  }
  std::string text;
  google::protobuf::TextFormat::PrintFieldValueToString(message, &field, index,
                                                        &text);
  return text;
}

}  // namespace

std::string SpellEnum(const google::protobuf::EnumValueDescriptor& value) {
  const std::string& unspecified = value.type()->value(0)->name();
  const std::string prefix = unspecified.substr(0, unspecified.rfind('_') + 1);
  return absl::AsciiStrToLower(value.name().substr(
      value.name().starts_with(prefix) ? prefix.size() : 0));
}

absl::Status SetScalar(Message& message, const FieldDescriptor& field,
                       const std::string& text) {
  const auto& reflection = *message.GetReflection();
  if (field.type() == FieldDescriptor::TYPE_ENUM)
    return SetEnum(message, field, text);
  if (field.type() == FieldDescriptor::TYPE_BOOL)
    return SetBool(message, field, text);
  if (field.type() == FieldDescriptor::TYPE_INT32) {
    int32_t value = 0;
    if (!ParseWhole(text, value))
      return Expected(text, "a whole number below 2^31");
    reflection.SetInt32(&message, &field, value);
  } else if (field.type() == FieldDescriptor::TYPE_UINT64) {
    uint64_t value = 0;
    if (!ParseWhole(text, value))
      return Expected(text, "a whole number, 0 or more");
    reflection.SetUInt64(&message, &field, value);
  } else if (field.type() == FieldDescriptor::TYPE_DOUBLE) {
    double value = 0;
    if (!absl::SimpleAtod(text, &value) || !std::isfinite(value)) {
      return Expected(text, "a number, such as 0.5 or 3e-4");
    }
    reflection.SetDouble(&message, &field, value);
  } else {
    if (RepairUtf8(text) != text)
      return Expected(RepairUtf8(text), "UTF-8 text");
    reflection.SetString(&message, &field, text);
  }
  return absl::OkStatus();
}

std::optional<bool> ParseTruth(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

bool HasFreeKeys(const FieldDescriptor& field) {
  return field.message_type() == google::protobuf::Struct::descriptor();
}

std::map<std::string, std::string> Flatten(const Message& message,
                                           const std::string& prefix) {
  std::map<std::string, std::string> values;
  for (const FieldDescriptor* field : SetFields(message)) {
    for (const int index : Indexes(message, *field)) {
      std::string key = (prefix.empty() ? "" : prefix + ".") + field->name();
      if (index >= 0) key += fmt::format("[{}]", index);
      if (HasFreeKeys(*field)) {
        values[key] = StructAsJson(static_cast<const google::protobuf::Struct&>(
            Child(message, *field, index)));
      } else if (field->message_type() != nullptr) {
        values.merge(Flatten(Child(message, *field, index), key));
      } else {
        values[key] = SpellValue(message, *field, index);
      }
    }
  }
  return values;
}

absl::Status CheckAllKnown(const Message& message) {
  bool known = true;
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  // A job in a coordinator's database may hold a key that was removed since.
  for (int i = 0; i < unknown.field_count(); ++i)
    known = known && message.GetDescriptor()->IsReservedNumber(
                         unknown.field(i).number());
  for (const FieldDescriptor* field : SetFields(message)) {
    if (field->enum_type() != nullptr) {
      const int number = message.GetReflection()->GetEnumValue(message, field);
      known = known && field->enum_type()->FindValueByNumber(number) != nullptr;
    }
    if (field->message_type() == nullptr) continue;
    for (const int index : Indexes(message, *field)) {
      RETURN_IF_ERROR(CheckAllKnown(Child(message, *field, index)));
    }
  }
  if (known) return absl::OkStatus();
  return InvalidArgument(
      "The job's {} has a setting that this coordinator does not know. Upgrade "
      "the coordinator.",
      message.GetDescriptor()->name());
}

}  // namespace lockstep
