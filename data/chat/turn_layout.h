// Finding, in a rendered conversation, the part of a turn that the model
// writes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "data/chat/conversation.h"
#include "data/jinja/interpreter.h"

namespace lockstep {

// What a template prints around an assistant's words. The interpreter reports
// where each turn lies, so only its two ends have to be recognised, and nothing
// that a message says can be mistaken for them.
class TurnLayout {
 public:
  using Renderer = std::function<absl::StatusOr<jinja::Rendering>(
      const Conversation&, bool add_generation_prompt)>;

  // Learns the layout from made-up conversations. `name` is for errors.
  static absl::StatusOr<TurnLayout> Probe(const Renderer& render,
                                          std::string_view name);

  const std::string& end_of_turn() const { return end_of_turn_; }
  // Whether a turn is ended only by the tag that opens the next, as in GLM's
  // template. Nothing then ends the last one.
  bool is_ended_by_next_turn() const { return is_ended_by_next_turn_; }
  // Whether reasoning is a message of its own, which ends as a turn does, as in
  // Harmony. A reply's last message then ends with another token.
  bool has_channels() const { return !answer_opening_.empty(); }

  // ChatTemplate describes these two.
  std::vector<std::string> stop_texts() const;
  std::optional<std::string_view> AnswerIn(std::string_view reply) const;

  // The part of an assistant's `turn` of `text` from after its header through
  // its terminator, or nullopt if it is not laid out as the probes were.
  std::optional<Range> Reply(std::string_view text, Range turn) const;

 private:
  static absl::StatusOr<TurnLayout> ProbeWith(const Value& tools,
                                              const Renderer& render,
                                              std::string_view name);
  void ProbeChannels(const Value& tools, const Renderer& render,
                     std::string_view answer_opening);

  // Longest first. The last turn's may differ from the others'.
  std::vector<std::string> headers_;
  // Of a turn with reasoning, with a call or after a result, if it has none of
  // `headers_`.
  std::vector<std::string> other_headers_;
  std::string end_of_turn_;
  // What ends the last turn instead, if that lacks end_of_turn_.
  std::string end_of_chat_;
  // Both are empty without channels. The first follows the header.
  std::string answer_opening_;
  std::string end_of_call_;
  bool is_ended_by_next_turn_ = false;
};

}  // namespace lockstep
