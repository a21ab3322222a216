#include "base/json.h"

#include "base/text.h"
#include "base/text_decoder.h"

namespace lockstep {
namespace {

constexpr int kMaxJsonDepth = 64;
constexpr int64_t kMaxJsonBytes = 128 << 20;

// Copying or printing a Json recurses, so depth is bounded before parsing.
bool NestsTooDeeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (text[i] == '\\') ++i;
    } else if (text[i] == '[' || text[i] == '{') {
      ++depth;
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    }
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text,
                                     std::string_view path) {
  if (NestsTooDeeply(text)) {
    return InvalidArgument("{} nests JSON more than {} levels deep.", path,
                           kMaxJsonDepth);
  }
  try {
    Json json = Json::parse(text);
    if (json.is_object()) return json;
    return InvalidArgument("{} must hold a JSON object.", path);
  } catch (const Json::exception& error) {
    return InvalidArgument(
        "{} is not valid JSON ({}). Repair or replace the file.", path,
        Excerpt(error.what(), kMaxJsonErrorBytes));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxJsonBytes));
  return ParseJsonObject(text, path);
}

const Json& Member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

}  // namespace lockstep
