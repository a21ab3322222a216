#include "data/tokenizer/tokenizer_json.h"

#include <algorithm>
#include <array>

#include "base/checksum.h"
#include "base/json.h"
#include "data/tokenizer/characters.h"
#include "data/tokenizer/regex_syntax.h"

namespace lockstep {
namespace {

// These bound the memory and the time that a damaged file can cost.
constexpr int64_t kMaxIds = 1 << 22;
constexpr size_t kMaxAddedTokenBytes = 1024;

std::string_view TextOf(const Json& value) {
  if (!value.is_string()) return {};
  return value.get_ref<const std::string&>();
}

std::string_view TextOf(const Json& object, const std::string& key) {
  return TextOf(Member(object, key));
}

bool Flag(const Json& object, const std::string& key, bool otherwise = false) {
  const Json& value = Member(object, key);
  return value.is_boolean() ? value.get<bool>() : otherwise;
}

bool IsType(const Json& step, std::string_view type) {
  return TextOf(step, "type") == type;
}

std::optional<int32_t> AsId(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() >= kMaxIds) {
    return std::nullopt;
  }
  return value.get<int32_t>();
}

// ASCII, so it can be cut anywhere.
std::string Excerpt(const Json& value) {
  constexpr size_t kMaxBytes = 240;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kMaxBytes ? text.substr(0, kMaxBytes) + "..." : text;
}

absl::Status Unsupported(std::string_view place, std::string_view what) {
  return InvalidArgument(
      "{}: {} is not supported. Use a BPE tokenizer, byte-level or with byte "
      "fallback, of a kind that docs/tokenizers.md lists.",
      place, what);
}

absl::Status UnsupportedStep(std::string_view place, const Json& step) {
  return Unsupported(
      place, fmt::format("the step {} ({})", Excerpt(Member(step, "type")),
                         Excerpt(step)));
}

absl::Status Damaged(std::string_view place, std::string_view cause) {
  return InvalidArgument(
      "{}: {}. Download the file again, or save it again with the tokenizers "
      "library.",
      place, cause);
}

// The steps of a component in order, with Sequences opened.
class Steps {
 public:
  Steps(const Json& component, const std::string& list_key) {
    Collect(component, list_key);
  }

  // The next step, if it is of this type.
  const Json* Take(std::string_view type) {
    return !done() && IsType(next(), type) ? steps_[taken_++] : nullptr;
  }
  bool done() const { return taken_ == steps_.size(); }
  const Json& next() const { return *steps_[taken_]; }
  absl::Status Finish(std::string_view place) const {
    return done() ? absl::OkStatus() : UnsupportedStep(place, next());
  }

 private:
  void Collect(const Json& component, const std::string& list_key) {
    const Json& list = Member(component, list_key);
    if (IsType(component, "Sequence") && list.is_array()) {
      for (const Json& step : list) Collect(step, list_key);
    } else if (!component.is_null()) {
      steps_.push_back(&component);
    }
  }

  std::vector<const Json*> steps_;
  size_t taken_ = 0;
};

bool Replaces(const Json& step, std::string_view from, std::string_view to) {
  return TextOf(Member(step, "pattern"), "String") == from &&
         TextOf(step, "content") == to;
}

absl::Status ReadNormalizer(const Json& json, Normalizer& normalizer) {
  constexpr std::string_view kPlace = "normalizer";
  Steps steps(json, "normalizers");
  normalizer.nfc = steps.Take("NFC") != nullptr;
  if (normalizer.nfc) return steps.Finish(kPlace);
  const Json* prepend = steps.Take("Prepend");
  const Json* replace = steps.Take("Replace");
  if (replace != nullptr && !Replaces(*replace, " ", kSpaceMark)) {
    return UnsupportedStep(kPlace, *replace);
  }
  if (prepend != nullptr &&
      (replace == nullptr || TextOf(*prepend, "prepend") != kSpaceMark)) {
    return UnsupportedStep(kPlace, *prepend);
  }
  normalizer.marks_spaces = replace != nullptr;
  normalizer.prepends_mark = prepend != nullptr;
  return steps.Finish(kPlace);
}

std::optional<PrependScheme> ReadMetaspace(const Json& step) {
  if (TextOf(step, "replacement") != kSpaceMark || Flag(step, "split", true) ||
      !Flag(step, "add_prefix_space", true)) {
    return std::nullopt;
  }
  const std::string_view scheme = TextOf(step, "prepend_scheme");
  if (scheme == "never") return PrependScheme::kNever;
  if (scheme == "first") return PrependScheme::kFirst;
  if (scheme == "always" || scheme.empty()) return PrependScheme::kAlways;
  return std::nullopt;
}

absl::StatusOr<Splitter> ReadSplitter(const Json& step) {
  constexpr std::array<std::string_view, 5> kBehaviors = {
      "Removed", "Isolated", "MergedWithPrevious", "MergedWithNext",
      "Contiguous"};
  if (IsType(step, "Digits"))
    return Splitter::Create(Pcre2Digit(),
                            Flag(step, "individual_digits")
                                ? SplitBehavior::kIsolated
                                : SplitBehavior::kContiguous,
                            /*invert=*/false);
  const auto* behavior = std::ranges::find(
      kBehaviors,
      step.contains("behavior") ? TextOf(step, "behavior") : "Isolated");
  if (behavior == kBehaviors.end())
    return InvalidArgument("the behavior {}", Excerpt(step["behavior"]));
  const Json& given = Member(step, "pattern");
  std::string pattern = IsType(step, "Punctuation")
                            ? Pcre2Punctuation()
                            : Pcre2Literal(TextOf(given, "String"));
  if (given.contains("Regex")) {
    ASSIGN_OR_RETURN(pattern, ToPcre2Syntax(TextOf(given, "Regex")));
  }
  if (pattern.empty()) return InvalidArgument("a Split with no pattern");
  return Splitter::Create(
      pattern, static_cast<SplitBehavior>(behavior - kBehaviors.begin()),
      Flag(step, "invert"));
}

std::vector<const Json*> TakeSplittingSteps(Steps& steps) {
  std::vector<const Json*> taken;
  while (!steps.done() &&
         (IsType(steps.next(), "Split") || IsType(steps.next(), "Digits") ||
          IsType(steps.next(), "Punctuation")))
    taken.push_back(steps.Take(TextOf(steps.next(), "type")));
  return taken;
}

absl::StatusOr<std::vector<Splitter>> ReadSplitters(
    std::span<const Json* const> steps) {
  std::vector<Splitter> splitters;
  for (const Json* step : steps) {
    absl::StatusOr<Splitter> splitter = ReadSplitter(*step);
    if (!splitter.ok())
      return Unsupported("pre_tokenizer", MessageOf(splitter.status()));
    splitters.push_back(*std::move(splitter));
  }
  return splitters;
}

// Those patterns match every character, so to keep their matches is to isolate
// them.
std::optional<WordPattern> ScannerFor(const Json& step) {
  if (!IsType(step, "Split") ||
      TextOf(step, "behavior") !=
          (Flag(step, "invert") ? "Removed" : "Isolated"))
    return std::nullopt;
  return RecognizePattern(TextOf(Member(step, "pattern"), "Regex"));
}

absl::Status ReadPreTokenizer(const Json& json, Pipeline& pipeline) {
  constexpr std::string_view kPlace = "pre_tokenizer";
  Steps steps(json, "pretokenizers");
  if (const Json* metaspace = steps.Take("Metaspace")) {
    pipeline.metaspace = ReadMetaspace(*metaspace);
    if (!pipeline.metaspace) return UnsupportedStep(kPlace, *metaspace);
    return steps.Finish(kPlace);
  }
  std::vector<const Json*> before = TakeSplittingSteps(steps);
  const Json* bytes = steps.Take("ByteLevel");
  const std::vector<const Json*> after = TakeSplittingSteps(steps);
  RETURN_IF_ERROR(steps.Finish(kPlace));
  // Gemma splits at spaces, of which its normalizer has left none.
  std::erase_if(before, [&](const Json* step) {
    return pipeline.normalizer.marks_spaces &&
           TextOf(Member(*step, "pattern"), "String") == " " &&
           !Flag(*step, "invert");
  });
  if (bytes == nullptr)
    return before.empty()
               ? absl::OkStatus()
               : Unsupported(
                     kPlace,
                     "Digits, Punctuation or Split without ByteLevel after it");
  if (Flag(*bytes, "add_prefix_space")) return UnsupportedStep(kPlace, *bytes);
  pipeline.byte_level = true;
  if (Flag(*bytes, "use_regex", true)) {
    pipeline.pattern = WordPattern::kGpt2;
  } else if (const auto scanner =
                 before.empty() ? std::nullopt : ScannerFor(*before.back())) {
    pipeline.pattern = *scanner;
    before.pop_back();
  }
  pipeline.isolates_digits = !before.empty() && IsType(*before[0], "Digits") &&
                             Flag(*before[0], "individual_digits") &&
                             before.size() == 1 && after.empty();
  if (pipeline.isolates_digits) return absl::OkStatus();
  ASSIGN_OR_RETURN(pipeline.splitters, ReadSplitters(before));
  ASSIGN_OR_RETURN(pipeline.spelling_splitters, ReadSplitters(after));
  return absl::OkStatus();
}

absl::Status CheckModelOptions(const Json& model, const Pipeline& pipeline) {
  const Json& dropout = Member(model, "dropout");
  if (!dropout.is_null() && dropout != 0) {
    return Unsupported("model.dropout", Excerpt(dropout));
  }
  for (const std::string key :
       {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!TextOf(model, key).empty()) {
      return Unsupported("model." + key, Excerpt(Member(model, key)));
    }
  }
  const Normalizer& normalizer = pipeline.normalizer;
  const bool byte_fallback = Flag(model, "byte_fallback");
  if (pipeline.byte_level) {
    if (normalizer.marks_spaces || byte_fallback) {
      return Unsupported("model", "ByteLevel with Replace or byte_fallback");
    }
  } else if (!byte_fallback) {
    return Unsupported("model", "BPE with neither ByteLevel nor byte_fallback");
  } else if (normalizer.nfc || Flag(model, "ignore_merges")) {
    return Unsupported("model", "byte_fallback with NFC or ignore_merges");
  } else if (!normalizer.marks_spaces && !pipeline.metaspace) {
    return Unsupported("model", "byte_fallback without Metaspace or Replace");
  }
  return absl::OkStatus();
}

// Records how `id` is spelled; ReadDecoder turns that into bytes.
void SetSpelling(int32_t id, std::string_view token, Pipeline& pipeline) {
  if (id >= std::ssize(pipeline.decoded)) pipeline.decoded.resize(id + 1);
  pipeline.decoded[id] = token;
}

absl::Status ReadVocab(const Json& model, Pipeline& pipeline) {
  constexpr std::string_view kPlace = "model.vocab";
  const Json& vocab = Member(model, "vocab");
  if (!vocab.is_object() || vocab.empty()) {
    return Damaged(kPlace, "it must map tokens to ids");
  }
  pipeline.vocab.Reserve(vocab.size());
  for (const auto& [token, value] : vocab.get_ref<const Json::object_t&>()) {
    const std::optional<int32_t> id = AsId(value);
    if (!id || (*id < std::ssize(pipeline.decoded) &&
                !pipeline.decoded[*id].empty())) {
      return Damaged(
          kPlace, fmt::format("{} has the id {}, but each token needs its own "
                              "id from 0 to {}",
                              Excerpt(token), Excerpt(value), kMaxIds - 1));
    }
    pipeline.vocab.Add(token, *id);
    SetSpelling(*id, token, pipeline);
  }
  const bool may_drop_bytes =
      pipeline.byte_level && Member(model, "unk_token").is_null();
  for (int byte = 0; byte < 256; ++byte) {
    const std::string token =
        pipeline.byte_level
            ? SpellBytes(std::string(1, static_cast<char>(byte)))
            : fmt::format("<0x{:02X}>", byte);
    pipeline.byte_ids[byte] = pipeline.vocab.Find(token).value_or(-1);
    if (pipeline.byte_ids[byte] < 0 && !may_drop_bytes) {
      return Unsupported(
          kPlace, fmt::format("leaving the byte 0x{:02X} to unk_token", byte));
    }
  }
  return absl::OkStatus();
}

// The byte that a token such as "<0x0A>" stands for.
std::optional<char> FallbackByte(std::string_view token) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') {
    return std::nullopt;
  }
  const size_t high = kDigits.find(token[3]);
  const size_t low = kDigits.find(token[4]);
  if (high >= kDigits.size() || low >= kDigits.size()) return std::nullopt;
  return static_cast<char>(high << 4 | low);
}

// From "a b" or ["a", "b"]. Anything else gives an empty half.
std::pair<std::string_view, std::string_view> HalvesOf(const Json& merge) {
  if (merge.is_array() && merge.size() == 2) {
    return {TextOf(merge[0]), TextOf(merge[1])};
  }
  const std::string_view text = TextOf(merge);
  const size_t space = text.find(' ');
  if (space == std::string_view::npos) return {};
  return {text.substr(0, space), text.substr(space + 1)};
}

absl::Status ReadMerges(const Json& model, Pipeline& pipeline,
                        Checksum& checksum) {
  const Json& merges = Member(model, "merges");
  if (!merges.is_array()) return Damaged("model.merges", "it must be a list");
  pipeline.merges = MergeTable(merges.size());
  std::string joined;
  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const auto place = [&] { return fmt::format("model.merges[{}]", rank); };
    if (TextOf(merges[rank]).starts_with("#version")) continue;
    const auto [left, right] = HalvesOf(merges[rank]);
    joined.assign(left).append(right);
    const Merge merge = {pipeline.vocab.Find(left).value_or(-1),
                         pipeline.vocab.Find(right).value_or(-1),
                         pipeline.vocab.Find(joined).value_or(-1), rank};
    if (left.empty() || right.empty() ||
        std::min({merge.left, merge.right, merge.merged}) < 0) {
      return Damaged(place(), Excerpt(merges[rank]) +
                                  " must be two tokens of the vocabulary that "
                                  "join to make a third");
    }
    pipeline.merges.Add(merge);
    checksum.Add(fmt::format("{} {},", merge.left, merge.right));
    if (pipeline.byte_level) continue;
    if (FallbackByte(left) || FallbackByte(right)) {
      return Unsupported(place(), "a merge of fallback bytes");
    }
    pipeline.joined_pairs.Add(CharacterBefore(left, left.size()).code,
                              CharacterAt(right, 0).code);
  }
  pipeline.prefers_whole_words = Flag(model, "ignore_merges");
  if (pipeline.byte_level && pipeline.pattern == WordPattern::kNone &&
      !pipeline.HasSplitters() && !pipeline.MapsBytesToIds()) {
    return Unsupported("pre_tokenizer", "ByteLevel with merges but no regex");
  }
  return absl::OkStatus();
}

// `next_id` is the id for a token that the vocabulary lacks.
absl::StatusOr<AddedToken> ReadAddedToken(const Json& json,
                                          const std::string& place,
                                          int32_t next_id,
                                          const Pipeline& pipeline) {
  const std::string_view content = TextOf(json, "content");
  const std::optional<int32_t> id = AsId(Member(json, "id"));
  if (!id || content.empty() || content.size() > kMaxAddedTokenBytes) {
    return Damaged(place, fmt::format("it needs an id, and content of 1 to {} "
                                      "bytes",
                                      kMaxAddedTokenBytes));
  }
  if (Flag(json, "single_word")) return Unsupported(place, "single_word");
  // The reference renumbers such a token, so neither id can be trusted.
  const int32_t expected = pipeline.vocab.Find(content).value_or(next_id);
  if (*id != expected) {
    return Damaged(place,
                   fmt::format("{} has the id {}, but its place gives it {}",
                               Excerpt(content), *id, expected));
  }
  return AddedToken{std::string(content), *id, Flag(json, "lstrip"),
                    Flag(json, "rstrip"), Flag(json, "normalized")};
}

absl::Status ReadAddedTokens(const Json& list, Pipeline& pipeline,
                             Checksum& checksum) {
  if (!list.is_null() && !list.is_array()) {
    return Damaged("added_tokens", "it must be a list");
  }
  auto next_id = static_cast<int32_t>(pipeline.vocab.size());
  bool any_strips_right = false;
  bool any_leading_space = false;
  Rewriter rewriter;
  for (size_t i = 0; i < list.size(); ++i) {
    const std::string place = fmt::format("added_tokens[{}]", i);
    ASSIGN_OR_RETURN(const AddedToken token,
                     ReadAddedToken(list[i], place, next_id, pipeline));
    next_id = std::max(next_id, token.id + 1);
    std::string_view spelling = token.content;
    if (token.normalized) {
      const auto normalize = [&](bool continues) {
        return pipeline.normalizer
            .Apply({token.content}, continues, /*track=*/false, rewriter)
            .text;
      };
      pipeline.bare_normalized_tokens.Add(normalize(true), token);
      spelling = normalize(false);
    }
    AddedTokenMatcher& matcher =
        token.normalized ? pipeline.normalized_tokens : pipeline.raw_tokens;
    if (pipeline.added_ids.Find(token.content) ||
        !matcher.Add(spelling, token)) {
      return Damaged(place, Excerpt(token.content) + " is listed twice");
    }
    pipeline.added_ids.Add(token.content, token.id);
    SetSpelling(token.id, spelling, pipeline);
    pipeline.is_added.resize(pipeline.decoded.size());
    pipeline.is_added[token.id] = true;
    pipeline.strips_whitespace |= token.strips_left || token.strips_right;
    any_strips_right |= token.strips_right;
    any_leading_space |=
        (CharacterTraits()[CharacterAt(spelling, 0).code] & kWhitespace) != 0;
    checksum.Add(fmt::format("{} {} {} {},", token.id, token.strips_left,
                             token.strips_right, token.normalized));
  }
  // The reference would give the same whitespace to both tokens.
  if (any_strips_right && any_leading_space) {
    return Unsupported("added_tokens",
                       "rstrip beside a token that starts with whitespace");
  }
  return absl::OkStatus();
}

absl::Status ReadTemplate(const Json& step, Pipeline& pipeline) {
  constexpr std::string_view kPlace = "post_processor";
  const Json& items = Member(step, "single");
  if (!items.is_array() || items.empty() ||
      !items.back().contains("Sequence")) {
    return InvalidArgument(
        "{}: a template that puts tokens after the text is not supported, "
        "since training adds the end of text itself. Remove them from "
        "\"single\".",
        kPlace);
  }
  std::vector<int32_t> ids;
  for (size_t i = 0; i + 1 < items.size(); ++i) {
    const std::string name(TextOf(Member(items[i], "SpecialToken"), "id"));
    const Json& values =
        Member(Member(Member(step, "special_tokens"), name), "ids");
    const auto is_known = [&](const Json& value) {
      return AsId(value).value_or(kMaxIds) < std::ssize(pipeline.decoded);
    };
    if (!values.is_array() ||
        !std::all_of(values.begin(), values.end(), is_known)) {
      return Damaged(kPlace,
                     Excerpt(items[i]) + " has no ids in the vocabulary");
    }
    for (const Json& value : values) ids.push_back(*AsId(value));
  }
  pipeline.prefix = std::move(ids);
  return absl::OkStatus();
}

absl::Status ReadPostProcessor(const Json& json, Pipeline& pipeline) {
  Steps steps(json, "processors");
  steps.Take("ByteLevel");  // It only trims offsets.
  if (const Json* step = steps.Take("TemplateProcessing")) {
    RETURN_IF_ERROR(ReadTemplate(*step, pipeline));
  }
  steps.Take("ByteLevel");
  return steps.Finish("post_processor");
}

std::string DecodePiece(std::string_view token) {
  if (const std::optional<char> byte = FallbackByte(token)) return {*byte};
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const bool mark = rest.starts_with(kSpaceMark);
    bytes += mark ? ' ' : rest[0];
    rest.remove_prefix(mark ? kSpaceMark.size() : 1);
  }
  return bytes;
}

absl::Status ReadDecoder(const Json& json, Pipeline& pipeline) {
  constexpr std::string_view kPlace = "decoder";
  Steps steps(json, "decoders");
  if (pipeline.byte_level) {
    if (steps.Take("ByteLevel") == nullptr)
      return UnsupportedStep(kPlace, json);
    for (std::string& token : pipeline.decoded) token = BytesOfSpelling(token);
    return steps.Finish(kPlace);
  }
  const Json* replace = steps.Take("Replace");
  if (replace == nullptr || !Replaces(*replace, kSpaceMark, " ") ||
      steps.Take("ByteFallback") == nullptr || steps.Take("Fuse") == nullptr) {
    return UnsupportedStep(kPlace, json);
  }
  if (const Json* strip = steps.Take("Strip")) {
    if (TextOf(*strip, "content") != " " || Member(*strip, "start") != 1 ||
        Member(*strip, "stop") != 0) {
      return UnsupportedStep(kPlace, *strip);
    }
    pipeline.decoder_strips_space = true;
  }
  for (std::string& token : pipeline.decoded) token = DecodePiece(token);
  return steps.Finish(kPlace);
}

void AddSettings(const Pipeline& pipeline, Checksum& checksum) {
  const Normalizer& normalizer = pipeline.normalizer;
  checksum.Add(fmt::format(
      "{} {} {} {} {} {} {} {};", normalizer.nfc, normalizer.marks_spaces,
      normalizer.prepends_mark, pipeline.byte_level, pipeline.isolates_digits,
      static_cast<int>(pipeline.pattern),
      pipeline.metaspace ? static_cast<int>(*pipeline.metaspace) : -1,
      pipeline.prefers_whole_words));
  for (const Splitter& splitter : pipeline.splitters)
    checksum.Add(splitter.description());
  for (const Splitter& splitter : pipeline.spelling_splitters)
    checksum.Add("spelled " + splitter.description());
  for (const std::string& token : pipeline.decoded) {
    checksum.Add(fmt::format("{}:{}", token.size(), token));
  }
  for (const int32_t id : pipeline.prefix) checksum.Add(fmt::format("{},", id));
}

absl::Status ReadComponents(const Json& json, Pipeline& pipeline,
                            Checksum& checksum) {
  const Json& model = Member(json, "model");
  if (!model.is_object()) return Damaged("model", "it is missing");
  // First, because it says most about a tokenizer of another kind. Files from
  // before the field existed have no type.
  if (model.contains("type") && !IsType(model, "BPE")) {
    return Unsupported("model.type", Excerpt(Member(model, "type")));
  }
  RETURN_IF_ERROR(
      ReadNormalizer(Member(json, "normalizer"), pipeline.normalizer));
  RETURN_IF_ERROR(ReadPreTokenizer(Member(json, "pre_tokenizer"), pipeline));
  RETURN_IF_ERROR(CheckModelOptions(model, pipeline));
  RETURN_IF_ERROR(ReadVocab(model, pipeline));
  RETURN_IF_ERROR(ReadMerges(model, pipeline, checksum));
  RETURN_IF_ERROR(
      ReadAddedTokens(Member(json, "added_tokens"), pipeline, checksum));
  RETURN_IF_ERROR(ReadPostProcessor(Member(json, "post_processor"), pipeline));
  AddSettings(pipeline, checksum);  // While tokens still have their spellings.
  return ReadDecoder(Member(json, "decoder"), pipeline);
}

// A special token is a string, null or {"content": ...}.
absl::Status ReadSpecialToken(const Json& config, const std::string& key,
                              std::string_view name, std::string& token) {
  const Json& value = Member(config, key);
  const Json& text = value.is_object() ? Member(value, "content") : value;
  if (!value.is_null() && !text.is_string()) {
    return InvalidArgument("{}: {} is {}. Set it to a token's text, or null.",
                           name, key, Excerpt(value));
  }
  if (token.empty()) token = TextOf(text);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<const Pipeline>> ParsePipeline(
    const NamedJson& tokenizer, std::span<const NamedJson> configs) {
  ASSIGN_OR_RETURN(const Json json,
                   ParseJsonObject(tokenizer.text, tokenizer.name));
  auto pipeline = std::make_unique<Pipeline>();
  Checksum checksum;
  RETURN_IF_ERROR(
      WithContext(tokenizer.name, ReadComponents(json, *pipeline, checksum)));
  for (const auto& [name, text] : configs) {
    ASSIGN_OR_RETURN(const Json config, ParseJsonObject(text, name));
    RETURN_IF_ERROR(
        ReadSpecialToken(config, "bos_token", name, pipeline->bos_token));
    RETURN_IF_ERROR(
        ReadSpecialToken(config, "eos_token", name, pipeline->eos_token));
  }
  for (const char* usual : {"<|endoftext|>", "</s>", "<|end_of_text|>"}) {
    if (pipeline->eos_token.empty() && pipeline->added_ids.Find(usual)) {
      pipeline->eos_token = usual;
    }
  }
  pipeline->fingerprint = checksum.Add(pipeline->eos_token).Hex();
  return pipeline;
}

}  // namespace lockstep
