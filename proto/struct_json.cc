#include "proto/struct_json.h"

#include <cmath>

#include "base/json.h"

namespace lockstep {
namespace {

Json ObjectOf(const google::protobuf::Struct& object);

Json JsonOf(const google::protobuf::Value& value) {
  if (value.has_struct_value()) return ObjectOf(value.struct_value());
  if (value.has_string_value()) return value.string_value();
  if (value.has_bool_value()) return value.bool_value();
  if (value.has_number_value()) {
    const double number = value.number_value();
    const bool is_whole =
        number == std::floor(number) && std::abs(number) < 0x1p53;
    return is_whole ? Json(static_cast<int64_t>(number)) : Json(number);
  }
  if (!value.has_list_value()) return nullptr;
  Json list = Json::array();
  for (const google::protobuf::Value& item : value.list_value().values())
    list.push_back(JsonOf(item));
  return list;
}

Json ObjectOf(const google::protobuf::Struct& object) {
  Json json = Json::object();
  for (const auto& [key, value] : object.fields()) json[key] = JsonOf(value);
  return json;
}

}  // namespace

std::string StructAsJson(const google::protobuf::Struct& object) {
  return ObjectOf(object).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
