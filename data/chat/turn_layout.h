// Finding, in a rendered conversation, the part of a turn that the model
// writes.
#pragma once

#include <array>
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
  // What lies before and after the tools' results in such a reply, where the
  // template prints them within the caller's turn, as Gemma 4's does. Either
  // may be empty.
  std::array<Range, 2> AroundResults(std::string_view text, Range reply) const;

 private:
  static absl::StatusOr<TurnLayout> ProbeWith(const Value& tools,
                                              const Renderer& render,
                                              std::string_view name);
  void ProbeChannels(const Value& tools, const Renderer& render,
                     std::string_view answer_opening);
  void ProbeInlineResults(const Value& tools, const Renderer& render);

  // Longest first. The last turn's may differ from the others'.
  std::vector<std::string> headers_;
  // Of a turn with reasoning, with a call or after a result, if it has none of
  // `headers_`.
  std::vector<std::string> other_headers_;
  std::string end_of_turn_;
  // What ends the last turn instead, if that lacks end_of_turn_.
  std::string end_of_chat_;
  std::string answer_opening_;  // With channels, it follows the header.
  // With channels, or with results in the caller's turn. It then starts each
  // result too, and the other ends it.
  std::string end_of_call_;
  std::string end_of_result_;
  bool is_ended_by_next_turn_ = false;
};

}  // namespace lockstep
