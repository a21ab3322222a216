#include "base/json.h"

#include "base/json_size.h"
#include "base/text.h"
#include "base/text_decoder.h"

namespace lockstep {
namespace {

constexpr int kMaxJsonDepth = 64;
constexpr int64_t kMaxJsonBytes = 128 << 20;
// A tokenizer of 262,144 tokens has about 2,000,000.
constexpr int64_t kMaxJsonValues = 8'000'000;

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text,
                                     std::string_view path) {
  const JsonSize size = MeasureJson(text);
  if (size.values > kMaxJsonValues) {
    return InvalidArgument(
        "{} is over the limit of {} JSON values. Check that it is the file you "
        "meant.",
        path, kMaxJsonValues);
  }
  // Copying or printing a Json recurses.
  if (size.depth > kMaxJsonDepth) {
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
