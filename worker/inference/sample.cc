#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numeric>

#include "base/random.h"
#include "base/terminal_output.h"
#include "base/text.h"
#include "worker/inference/inference.h"
#include "worker/inference/loaded_model.h"
#include "worker/inference/model_source.h"

namespace lockstep {
namespace {

int32_t Choose(const std::vector<float>& logits,
               const internal::SampleTask& task, Random& random) {
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const size_t count =
      task.temperature() == 0
          ? 1
          : std::min<size_t>(task.top_k() > 0 ? task.top_k() : SIZE_MAX,
                             ids.size());
  std::ranges::partial_sort(ids, ids.begin() + static_cast<int64_t>(count),
                            [&](int32_t a, int32_t b) {
                              return std::pair(-logits[a], a) <
                                     std::pair(-logits[b], b);
                            });
  if (count == 1) return ids[0];
  std::vector<double> sums;
  sums.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    sums.push_back(
        (i > 0 ? sums.back() : 0) +
        std::exp((logits[ids[i]] - logits[ids[0]]) / task.temperature()));
  }
  return ids[std::ranges::lower_bound(sums, random.Uniform() * sums.back()) -
             sums.begin()];
}

// Ownership: borrows all that it is given.
class Sampler {
 public:
  Sampler(const internal::SampleTask& task, const ModelSource& source,
          const TextCodec& codec, Device& device)
      : task_(task),
        name_(task.options().model_dir()),
        source_(source),
        codec_(codec),
        device_(device),
        random_(task.seed()) {
    if (!task.system().empty())
      chat_.messages.push_back({"system", task.system()});
  }

  absl::Status AnswerPrompt() {
    chat_.messages.push_back({"user", task_.prompt()});
    ASSIGN_OR_RETURN(std::vector<int32_t> ids, EncodePrompt());
    if (std::ssize(ids) > source_.shape.max_positions()) {
      return InvalidArgument(
          "The prompt has {} tokens, but {} has {} positions. Shorten it.",
          ids.size(), name_, source_.shape.max_positions());
    }
    RETURN_IF_ERROR(Load(std::ssize(ids) + task_.max_tokens()));
    if (!task_.chat()) RETURN_IF_ERROR(WriteStandardOutput(task_.prompt()));
    return Continue(std::move(ids)).status();
  }

  absl::Status Converse() {
    RETURN_IF_ERROR(Load(task_.context()));
    for (std::string line;;) {
      if (isatty(STDIN_FILENO) != 0) fmt::print(stderr, "> ");
      if (!std::getline(std::cin, line)) return absl::OkStatus();
      if (line.ends_with('\r')) line.pop_back();
      if (line.empty()) continue;
      if (RepairUtf8(line) != line)
        return InvalidArgument("A line of standard input is not UTF-8 text.");
      chat_.messages.push_back({"user", line});
      ASSIGN_OR_RETURN(std::vector<int32_t> ids, EncodeWhatFits());
      ASSIGN_OR_RETURN(const std::string reply, Continue(std::move(ids)));
      chat_.messages.push_back(
          {"assistant",
           std::string(codec_.chat->AnswerIn(reply).value_or(""))});
    }
  }

 private:
  absl::Status Load(int64_t most_tokens) {
    window_ = std::min<int64_t>(most_tokens, source_.shape.max_positions());
    // A model that was trained from nothing has never seen a longer context.
    if (source_.job &&
        source_.job->model().init() == v1::ModelSpec::INIT_RANDOM)
      window_ =
          std::min<int64_t>(window_, source_.job->data().sequence_length());
    const Workload work{.compute = ComputeType(task_.options().precision()),
                        .sequence_length = window_,
                        .micro_batch_size = 1,
                        .batch_size = 1};
    ASSIGN_OR_RETURN(
        model_,
        LoadedModel::Load(source_.weights, source_.Describe(), work, device_));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<int32_t>> EncodePrompt() const {
    const Tokenizer& tokenizer = *codec_.tokenizer;
    std::vector<int32_t> ids;
    std::string text = task_.prompt();
    if (task_.chat()) {
      RETURN_IF_ERROR(codec_.chat.status());
      ASSIGN_OR_RETURN(
          text, codec_.chat->Render(chat_, /*add_generation_prompt=*/true));
    } else {
      ids.assign(tokenizer.prefix().begin(), tokenizer.prefix().end());
    }
    RETURN_IF_ERROR(Encoder(codec_.tokenizer).Encode(text, ids, {}));
    if (ids.empty()) ids.push_back(tokenizer.end_of_text().value_or(0));
    const int32_t largest = std::ranges::max(ids);
    if (largest < source_.shape.vocab_size()) return ids;
    return InvalidArgument(
        "The prompt gives token id {}, but {} has a vocabulary of {}. Use the "
        "model's own tokenizer.",
        largest, name_, source_.shape.vocab_size());
  }

  // Forgets the oldest exchanges until there is room for a reply.
  absl::StatusOr<std::vector<int32_t>> EncodeWhatFits() {
    const int64_t room =
        window_ - std::min<int64_t>(task_.max_tokens(), window_ / 4);
    for (const int first = task_.system().empty() ? 0 : 1;;) {
      ASSIGN_OR_RETURN(std::vector<int32_t> ids, EncodePrompt());
      if (std::ssize(ids) <= room) return ids;
      const bool has_older = std::ssize(chat_.messages) > first + 1;
      fmt::print(stderr, "The context holds {} tokens, so the model {}.\n",
                 window_,
                 has_older ? "forgets the oldest exchange"
                           : "may not see how this message starts");
      if (!has_older) return ids;
      chat_.messages.erase(chat_.messages.begin() + first,
                           chat_.messages.begin() + first + 2);
    }
  }

  bool EndsReply(int32_t id, std::string_view reply) const {
    const Tokenizer& tokenizer = *codec_.tokenizer;
    if (id == tokenizer.end_of_text()) return true;
    if (!task_.chat()) return false;
    // It may also end the reasoning before an answer.
    if (id == tokenizer.IdOf(codec_.chat->end_of_turn()))
      return codec_.chat->AnswerIn(reply).has_value();
    return std::ranges::any_of(
        codec_.chat->stop_texts(),
        [&](const std::string& stop) { return id == tokenizer.IdOf(stop); });
  }

  // Prints what the model adds as it comes, and returns it.
  absl::StatusOr<std::string> Continue(std::vector<int32_t> ids) {
    const Tokenizer& tokenizer = *codec_.tokenizer;
    size_t printed = tokenizer.Decode(ids).size();
    std::string reply;
    for (int count = 0; count < task_.max_tokens(); ++count) {
      ASSIGN_OR_RETURN(
          std::vector<float> logits,
          model_->Predict(
              {ids.end() - std::min(window_, std::ssize(ids)), ids.end()}));
      if (!std::ranges::all_of(
              logits, [](float logit) { return std::isfinite(logit); })) {
        return FailedPrecondition(
            "The model's output is NaN or infinite. Check the weights in {}.",
            name_);
      }
      logits.resize(
          std::min(source_.shape.vocab_size(), tokenizer.vocab_size()));
      const int32_t id = Choose(logits, task_, random_);
      if (EndsReply(id, reply)) break;
      ids.push_back(id);
      // A character can span tokens, and is held back until it is whole.
      const std::string text = tokenizer.Decode(ids).substr(printed);
      const size_t whole = text.size() - UnfinishedUtf8Bytes(text);
      const std::string piece = RepairUtf8(text.substr(0, whole));
      RETURN_IF_ERROR(WriteStandardOutput(piece));
      reply += piece;
      printed += whole;
    }
    RETURN_IF_ERROR(WriteStandardOutput("\n"));
    return reply;
  }

  const internal::SampleTask& task_;
  const std::string& name_;
  const ModelSource& source_;
  const TextCodec& codec_;
  Device& device_;
  Random random_;
  Conversation chat_;
  int64_t window_ = 0;
  std::unique_ptr<LoadedModel> model_;
};

}  // namespace

absl::Status Sample(const internal::SampleTask& task, Device& device) {
  ASSIGN_OR_RETURN(const ModelSource source, ModelSource::Open(task.options()));
  ASSIGN_OR_RETURN(const TextCodec codec, TextCodec::Open(source.text));
  Sampler sampler(task, source, codec, device);
  return task.converses() ? sampler.Converse() : sampler.AnswerPrompt();
}

}  // namespace lockstep
