#include "data/tokenizer/new_tokens.h"

#include "base/file.h"
#include "base/json.h"

namespace lockstep {

absl::StatusOr<std::string> WithNewTokens(const NewTokens& tokens,
                                          const std::string& path,
                                          std::string text) {
  const std::string name = FileName(path);
  if (tokens.contents.empty() ||
      (name != "tokenizer.json" && name != "tokenizer_config.json" &&
       name != "added_tokens.json"))
    return text;
  ASSIGN_OR_RETURN(Json file, ParseJsonObject(text, path));
  int32_t id = tokens.first_id;
  for (const std::string& content : tokens.contents) {
    // Not special, or decoding would often leave it out.
    Json token = {{"content", content},  {"single_word", false},
                  {"lstrip", false},     {"rstrip", false},
                  {"normalized", false}, {"special", false}};
    if (name == "tokenizer.json") {
      if (!file["added_tokens"].is_array())
        file["added_tokens"] = Json::array();
      token["id"] = id;
      file["added_tokens"].push_back(token);
    } else if (name == "added_tokens.json") {
      file[content] = id;
    } else if (Member(file, "added_tokens_decoder").is_object()) {
      file["added_tokens_decoder"][std::to_string(id)] = token;
    }
    ++id;
  }
  return file.dump(2) + "\n";
}

}  // namespace lockstep
