#include "worker/untrained_tokens.h"

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "output/output_record.h"

namespace lockstep {
namespace {

// Two rows are twins if they are closer than this share of a usual row's
// distance from the mean. SmolLM2-135M's <|im_end|> is at 0.02, and at 0.19 in
// its instruct model, which has learned it. Ordinary tokens are at about 0.8.
constexpr double kTwinDistance = 0.1;

// Of the data's start. A token that is not among them would hardly train.
constexpr int64_t kMostSurveyedTokens = 1 << 24;

// The tokenizer's added tokens that the model must read, and must predict.
struct UsedTokens {
  std::set<int32_t> inputs;
  std::set<int32_t> targets;
};

absl::StatusOr<UsedTokens> FindUsedTokens(const Dataset& dataset,
                                          const Tokenizer& tokenizer,
                                          int32_t id_limit) {
  std::vector<bool> is_candidate(id_limit);
  for (int32_t id = 0; id < id_limit; ++id)
    is_candidate[id] = tokenizer.IsAdded(id);
  UsedTokens used;
  const auto note = [&](int32_t id, std::set<int32_t>& ids) {
    if (id >= 0 && id < id_limit && is_candidate[id]) ids.insert(id);
  };
  const int64_t length = dataset.sequence_length();
  std::vector<int32_t> memory(3 * length);
  const auto row = SequenceArrays::Over(memory.data(), length);
  int64_t surveyed = 0;
  for (int64_t i = 0; i < dataset.size() && surveyed < kMostSurveyedTokens;
       ++i, surveyed += length) {
    // It may fill only part of the row.
    std::fill_n(row.targets, length, kNoTarget);
    std::fill_n(row.positions, length, 0);
    RETURN_IF_ERROR(
        dataset.ReadBatch({i, i + 1}, /*rank=*/0, /*workers=*/1, row).status());
    for (int64_t at = 0; at < length; ++at) {
      note(row.targets[at], used.targets);
      // Nothing reads a document's last token, and padding is all such.
      if (at + 1 < length && row.positions[at + 1] > 0)
        note(row.tokens[at], used.inputs);
    }
  }
  return used;
}

class TwinSearch {
 public:
  TwinSearch(const ParameterSource& source, const Parameter& table)
      : source_(source), table_(table) {}

  // Adds to `found` those of `ids` that have a twin anywhere in the table.
  absl::Status Run(const std::set<int32_t>& ids, std::set<int32_t>& found) {
    constexpr int64_t kRowsAtOnce = 256;
    // All of a saved module's rows train.
    if (ids.empty() || table_.storage == Storage::kTrainable)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const double spread, SquaredSpread());
    const double limit = kTwinDistance * kTwinDistance * spread;
    std::vector<std::pair<int32_t, std::vector<float>>> sought;
    for (const int32_t id : ids) {
      ASSIGN_OR_RETURN(std::vector<float> row, ReadRows({id, id + 1}));
      sought.emplace_back(id, std::move(row));
    }
    for (int64_t i = 0; i < CeilDiv(table_.rows, kRowsAtOnce); ++i) {
      const Range part = Block(table_.rows, kRowsAtOnce, i);
      ASSIGN_OR_RETURN(const std::vector<float> rows, ReadRows(part));
      for (const auto& [id, row] : sought) {
        for (int64_t other = part.begin; other < part.end; ++other) {
          if (other != id &&
              IsWithin(row, &rows[(other - part.begin) * table_.cols], limit))
            found.insert(id);
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  static bool IsWithin(std::span<const float> row, const float* other,
                       double squared_limit) {
    double sum = 0;
    for (size_t i = 0; i < row.size() && sum < squared_limit; ++i) {
      const double difference = row[i] - other[i];
      sum += difference * difference;
    }
    return sum < squared_limit;
  }

  absl::StatusOr<std::vector<float>> ReadRows(Range rows) const {
    std::vector<float> values(rows.size() * table_.cols);
    RETURN_IF_ERROR(source_(table_,
                            {rows.begin * table_.cols, rows.end * table_.cols},
                            values.data()));
    return values;
  }

  // The mean squared distance of evenly spaced rows from their mean.
  absl::StatusOr<double> SquaredSpread() const {
    const int64_t count = std::min<int64_t>(table_.rows, 1024);
    const double share = 1 / static_cast<double>(count);
    std::vector<double> mean(table_.cols);
    double spread = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = i * table_.rows / count;
      ASSIGN_OR_RETURN(const std::vector<float> row, ReadRows({id, id + 1}));
      for (int64_t col = 0; col < table_.cols; ++col) {
        mean[col] += share * row[col];
        spread += share * row[col] * row[col];
      }
    }
    for (const double value : mean) spread -= value * value;
    return spread;
  }

  const ParameterSource& source_;
  const Parameter& table_;
};

// Nothing for a job that has not begun and is no branch.
std::optional<std::set<int32_t>> RecordedTokens(const v1::JobSpec& spec) {
  for (const std::string& folder :
       {spec.output_dir(), spec.branch_from().output_dir()}) {
    if (folder.empty()) continue;
    const auto record = ReadOutputRecord(folder).value_or(std::nullopt);
    if (!record) continue;
    std::set<int32_t> ids;
    for (const auto& [key, value] : record->identity()) {
      if (int32_t id = 0; key.starts_with("model.trained_tokens[") &&
                          absl::SimpleAtoi(value, &id))
        ids.insert(id);
    }
    return ids;
  }
  return std::nullopt;
}

bool FreezesATable(const v1::ModelSpec& spec, const ModelDescription& model) {
  return std::ranges::any_of(
      model.inventory.model_tensors(), [&](const HfTensor& tensor) {
        return tensor.parameter->has_row_for_each_token &&
               std::ranges::any_of(spec.freeze(), [&](const std::string& glob) {
                 return MatchesGlob(glob, tensor.name);
               });
      });
}

std::string ListTokens(const std::set<int32_t>& ids,
                       const Tokenizer& tokenizer) {
  std::string list;
  for (const int32_t& id : ids)
    list += (list.empty() ? "" : ", ") + tokenizer.Decode({&id, 1});
  return Excerpt(list, 200);
}

// Token shards need no tokenizer, but the model's says which ids are special.
std::shared_ptr<const Tokenizer> TokenizerOf(const JobInputs& inputs) {
  if (inputs.data.codec) return inputs.data.codec->tokenizer;
  const absl::StatusOr<TextCodec> codec = TextCodec::Open(inputs.text);
  return codec.ok() ? codec->tokenizer : nullptr;
}

struct TrainedTokens {
  std::vector<int32_t> ids;
  std::string notice;
};

absl::StatusOr<TrainedTokens> ChooseTrainedTokens(const v1::ResolvedJob& job,
                                                  const JobInputs& inputs) {
  const v1::ModelSpec& spec = job.spec().model();
  const v1::ModelShape& shape = job.shape();
  std::set<int32_t> ids(shape.trained_tokens().begin(),
                        shape.trained_tokens().end());
  TrainedTokens unchanged{{ids.begin(), ids.end()}};
  if (!spec.has_lora() || spec.init() != v1::ModelSpec::INIT_PRETRAINED)
    return unchanged;
  // The rows of tokens that the job adds train already.
  const int32_t id_limit = shape.has_added_tokens()
                               ? shape.added_tokens().first_id()
                               : shape.vocab_size();
  if (const auto recorded = RecordedTokens(job.spec())) {
    ids.insert(recorded->lower_bound(0), recorded->lower_bound(id_limit));
    return TrainedTokens{{ids.begin(), ids.end()}};
  }
  const std::shared_ptr<const Tokenizer> tokenizer = TokenizerOf(inputs);
  if (tokenizer == nullptr || !inputs.data.train) return unchanged;
  ASSIGN_OR_RETURN(UsedTokens used,
                   FindUsedTokens(*inputs.data.train, *tokenizer, id_limit));
  const ModelDescription model(job);
  if (shape.tied_head()) used.inputs.merge(std::exchange(used.targets, {}));
  std::set<int32_t> untrained;
  RETURN_IF_ERROR(TwinSearch(inputs.weights.all, *model.embedding.tokens)
                      .Run(used.inputs, untrained));
  RETURN_IF_ERROR(TwinSearch(inputs.weights.all, *model.head.weight)
                      .Run(used.targets, untrained));
  std::erase_if(untrained, [&](int32_t id) { return ids.contains(id); });
  if (untrained.empty()) return unchanged;
  const std::string finding = fmt::format(
      "The model cannot yet tell {} from tokens that it has never seen",
      ListTokens(untrained, *tokenizer));
  if (FreezesATable(spec, model)) {
    return TrainedTokens{
        unchanged.ids,
        finding +
            ", and model.freeze keeps those rows from training. It may "
            "not learn to stop: leave the embedding and the head out of "
            "model.freeze."};
  }
  ids.merge(untrained);
  return TrainedTokens{{ids.begin(), ids.end()},
                       finding + ", so those rows train beside the adapter."};
}

}  // namespace

absl::Status AddTrainedTokens(JobInputs& inputs) {
  v1::ResolvedJob& job = inputs.recorded_job;
  ASSIGN_OR_RETURN(const TrainedTokens tokens,
                   ChooseTrainedTokens(job, inputs));
  if (!tokens.notice.empty()) inputs.data.notices.push_back(tokens.notice);
  if (std::ssize(tokens.ids) == job.shape().trained_tokens_size())
    return absl::OkStatus();
  job.mutable_shape()->mutable_trained_tokens()->Assign(tokens.ids.begin(),
                                                        tokens.ids.end());
  ASSIGN_OR_RETURN(inputs.weights,
                   StartingWeights::Open(job, inputs.text.model_dir));
  return absl::OkStatus();
}

}  // namespace lockstep
