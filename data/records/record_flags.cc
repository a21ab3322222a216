#include "data/records/record_flags.h"

#include <algorithm>

#include "base/status.h"
#include "data/jinja/python_string.h"
#include "data/records/stored_values.h"

namespace lockstep {
namespace {

constexpr std::string_view kTrainFlags[] = {
    "weight",         "train",       "training",   "trainable",
    "train_on_turn",  "learn",       "loss",       "has_loss",
    "calculate_loss", "loss_weight", "loss_scale", "loss_mask",
    "step_loss_mask"};
// torchtune's, which is true for a message that is not trained.
constexpr std::string_view kMaskedFlag = "masked";
// Trainers differ on which way `mask` goes, and the others hold offsets.
constexpr std::string_view kUnclearFlags[] = {"mask", "train_detail",
                                              "training_detail"};
constexpr std::string_view kMediaKeys[] = {
    "image", "images", "image_url", "audio", "audios", "video", "videos"};

constexpr std::string_view kOrSkip =
    "Remove such records, or set `data.bad_records: skip`.";

std::optional<bool> TruthOf(const Value& flag) {
  if (flag.is_number() && (flag.real() == 0 || flag.real() == 1))
    return flag.Truth();
  if (!flag.is_string() || flag.text().size() > 5) return std::nullopt;
  const std::string word = ChangeCase(flag.text(), LetterCase::kLower);
  if (word == "true" || word == "1" || word == "1.0") return true;
  if (word == "false" || word == "0" || word == "0.0") return false;
  return std::nullopt;
}

// In a CSV file, both are text.
bool IsFalseAndNotZero(const Value& flag) {
  return TruthOf(flag) == false &&
         (flag.kind() == Value::Kind::kBool ||
          (flag.is_string() && !flag.text().starts_with('0')));
}

void Refuse(Findings& findings, std::string what, std::string_view advice) {
  findings.push_back(
      {Finding::Kind::kRefusal, std::move(what), std::string(advice)});
}

void RefuseMediaKey(std::string_view key, Findings& findings) {
  Refuse(findings,
         fmt::format("with `{}`, which a language model would not see", key),
         kOrSkip);
}

}  // namespace

bool IsTrainFlag(std::string_view key) {
  return key == kMaskedFlag || std::ranges::count(kTrainFlags, key) > 0 ||
         std::ranges::count(kUnclearFlags, key) > 0;
}

std::optional<bool> ReadTrainFlags(const Value& object, Findings& findings) {
  std::optional<bool> trained;
  for (size_t i = 0; i < object.keys().size(); ++i) {
    const std::string_view key = object.keys()[i].text();
    if (IsFiller(object.items()[i]) || !IsTrainFlag(key)) continue;
    const std::optional<bool> truth = TruthOf(object.items()[i]);
    if (!truth || std::ranges::count(kUnclearFlags, key) > 0) {
      Refuse(findings, fmt::format("with a `{}` that cannot be followed", key),
             "A message is trained whole or not at all: use `weight: 1` or "
             "`weight: 0`.");
      continue;
    }
    const bool wanted = *truth != (key == kMaskedFlag);
    trained = trained.value_or(true) && wanted;
  }
  return trained;
}

void RefuseMedia(const Value& message, Findings& findings) {
  for (const std::string_view key : kMediaKeys) {
    if (message[key].Truth()) RefuseMediaKey(key, findings);
  }
}

void RefuseChangedMeaning(const RecordKeys& keys, const Value& answers,
                          Findings& findings) {
  // Beside a document these are as likely to be a class, a score or a source.
  if (!answers.is_defined()) return;
  for (const std::string_view key : {"label", "kto_tag"}) {
    const Value& label = keys.Peek(key);
    // A `label` of 0 may well be a class.
    if (key == "label" ? IsFalseAndNotZero(label) : TruthOf(label) == false)
      Refuse(findings,
             fmt::format("with `{}: false`, which marks a bad answer in "
                         "preference (KTO) data",
                         key),
             kOrSkip);
  }
  for (const std::string_view key : {"chosen", "chosen_response"}) {
    if (keys.Peek(key).is_defined() && keys.Peek(key) != answers) {
      Refuse(findings,
             fmt::format("with `{}`, which is preference (DPO) data", key),
             "Set training.objective to dpo. Or, to train on the chosen "
             "answers alone, map them under the source's "
             "`fields`, or make them the last message.");
      findings.back().found_pairs = true;
    }
  }
  for (const std::string_view key : kTrainFlags) {
    // A `loss` of 0 may well be a score.
    if (key == "loss" ? IsFalseAndNotZero(keys.Peek(key))
                      : TruthOf(keys.Peek(key)) == false)
      Refuse(findings,
             fmt::format("whose `{}` says that it is not to be trained", key),
             kOrSkip);
  }
  for (const std::string_view key : kMediaKeys) {
    if (UnwrapCell(keys.Peek(key)).Truth()) RefuseMediaKey(key, findings);
  }
}

}  // namespace lockstep
