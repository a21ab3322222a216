// JSON from users' files, parsed within limits and without exceptions.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/status.h"

namespace lockstep {

using Json = nlohmann::json;

// The parser's messages quote the input, which may be of any length.
inline constexpr size_t kMaxJsonErrorBytes = 300;

// The text must hold one object. `path` only names it in errors.
absl::StatusOr<Json> ParseJsonObject(std::string_view text,
                                     std::string_view path);

absl::StatusOr<Json> ReadJsonObject(const std::string& path);

// `object[key]`, or null if there is no such key or it is no object.
const Json& Member(const Json& object, const std::string& key);

}  // namespace lockstep
