#include "data/chat/turn_layout.h"

#include <algorithm>

#include "data/jinja/python_string.h"
#include "data/jinja/value_parser.h"

namespace lockstep {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

size_t CommonPrefixSize(std::string_view a, std::string_view b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first -
         a.begin();
}

// The header is what a turn's `opening` shares with the generation prompt. The
// model is never given the rest, such as an empty <think> block, so must learn
// to write it.
std::string HeaderOf(std::string_view opening, std::string_view prompt) {
  std::string_view shared =
      opening.substr(0, CommonPrefixSize(opening, prompt));
  if (shared.size() < std::min(opening.size(), prompt.size())) {
    // "<think>" and "</think>" have no part of a token in common.
    const size_t bracket = shared.find_last_of("<>[]");
    if (bracket != kNowhere &&
        (shared[bracket] == '<' || shared[bracket] == '[')) {
      shared = shared.substr(0, bracket);
    }
  }
  // A space belongs to the token of the word after it.
  return std::string(shared.empty() ? StripRight(opening, " ") : shared);
}

// A probe's assistant turn, cut around its words.
struct ProbedTurn {
  std::string_view opening;
  std::string_view closing;
  std::string_view after;  // The rest of the conversation.
};

std::optional<ProbedTurn> CutTurn(const jinja::Rendering& rendering,
                                  size_t message, std::string_view words) {
  const std::string_view text = rendering.text;
  std::vector<Range> candidates = rendering.generated;
  candidates.insert(candidates.begin(), rendering.turns[message]);
  for (const Range& range : candidates) {
    const std::string_view turn = text.substr(range.begin, range.size());
    if (const size_t at = turn.find(words); at != kNowhere) {
      return ProbedTurn{turn.substr(0, at), turn.substr(at + words.size()),
                        text.substr(range.end)};
    }
  }
  return std::nullopt;
}

Value ProbeValue(std::string_view json) {
  return ParseValue(json, "").value_or(Value());
}

Message ProbeReasoning(const char* answer) {
  static const Value kFields =
      ProbeValue(R"({"reasoning_content": "ProbeWords"})");
  return {"assistant", answer, kFields};
}

Message ProbeCall() {
  static const Value kFields =
      ProbeValue(R"({"tool_calls": [{"id": "probe0001", "type": "function",
          "function": {"name": "ProbeWords", "arguments": {}}}]})");
  return {"assistant", "", kFields};
}

Message ProbeResult(const char* words) {
  static const Value kFields =
      ProbeValue(R"({"name": "ProbeWords", "tool_call_id": "probe0001"})");
  return {"tool", words, kFields};
}

// What follows "ProbeWords" in the turn of `reply`; "" if they are not printed.
std::string ClosingOf(const Message& reply, const Value& tools,
                      const TurnLayout::Renderer& render) {
  const auto rendering =
      render({{{"user", "ProbeQuestion"}, reply}, tools}, false);
  const auto turn =
      rendering.ok() ? CutTurn(*rendering, 1, "ProbeWords") : std::nullopt;
  return turn ? std::string(StripRight(turn->closing)) : "";
}

// A template that cannot print reasoning or a call has no header for it.
std::vector<std::string> OtherHeaders(const TurnLayout::Renderer& render,
                                      const Value& tools,
                                      std::string_view prompt) {
  const Message question = {"user", "ProbeQuestion"};
  const Message call = ProbeCall();
  std::vector<std::string> headers;
  for (const std::vector<Message>& messages :
       {std::vector<Message>{question, ProbeReasoning("")},
        {question, call},
        {question,
         call,
         ProbeResult("ProbeResult"),
         {"assistant", "ProbeWords"}}}) {
    const auto rendering = render({messages, tools}, false);
    const auto turn =
        rendering.ok() ? CutTurn(*rendering, messages.size() - 1, "ProbeWords")
                       : std::nullopt;
    if (turn) headers.push_back(HeaderOf(turn->opening, prompt));
  }
  return headers;
}

// The tag, such as <|user|>, that `text` starts with; or "".
std::string_view LeadingTag(std::string_view text) {
  constexpr size_t kMaxTagBytes = 64;
  return text.starts_with('<')
             ? text.substr(0, text.substr(0, kMaxTagBytes).find('>') + 1)
             : "";
}

std::string_view TrailingTag(std::string_view text) {
  const size_t tag = text.rfind('<');
  return tag != kNowhere && text.ends_with('>') ? text.substr(tag) : "";
}

// The offset just past the header that comes first in `turn`, or kNowhere.
size_t EndOfHeader(std::string_view turn,
                   const std::vector<std::string>& headers) {
  size_t begin = kNowhere;
  size_t end = kNowhere;
  for (const std::string& header : headers) {
    if (const size_t at = FindText(turn, header); at < begin) {
      begin = at;
      end = at + header.size();
    }
  }
  return end;
}

}  // namespace

absl::StatusOr<TurnLayout> TurnLayout::Probe(const Renderer& render,
                                             std::string_view name) {
  static const Value kTools = ProbeValue(R"([{"type": "function", "function": {
      "name": "probe", "description": "A probe.", "parameters": {"type": "object",
      "properties": {"x": {"type": "string", "description": "A value."}}, "required": ["x"]}}}])");
  absl::StatusOr<TurnLayout> layout = ProbeWith({}, render, name);
  if (layout.ok()) return layout;
  // A template for tool use may not run without any.
  absl::StatusOr<TurnLayout> with_tools = ProbeWith(kTools, render, name);
  return with_tools.ok() ? with_tools : layout;
}

absl::StatusOr<TurnLayout> TurnLayout::ProbeWith(const Value& tools,
                                                 const Renderer& render,
                                                 std::string_view name) {
  const Conversation chat = {{{"user", "ProbeQuestionOne"},
                              {"assistant", "ProbeAnswerOne"},
                              {"user", "ProbeQuestionTwo"},
                              {"assistant", "ProbeAnswerTwo"}},
                             tools};
  const Conversation question = {{chat.messages[0]}, tools};
  ASSIGN_OR_RETURN(const jinja::Rendering whole, render(chat, false));
  ASSIGN_OR_RETURN(const jinja::Rendering bare, render(question, false));
  ASSIGN_OR_RETURN(const jinja::Rendering prompted, render(question, true));
  const auto middle = CutTurn(whole, 1, *chat.messages[1].content);
  const auto last = CutTurn(whole, 3, *chat.messages[3].content);
  if (!middle || !last) {
    return InvalidArgument(
        "{} does not print each assistant message in a loop over `messages`, "
        "so what to train on is unclear. Put {{% generation %}} and {{% "
        "endgeneration %}} around the assistant's content and terminator.",
        name);
  }

  TurnLayout layout;
  // What ends a bare conversation, such as EOS, may begin as the prompt does.
  const size_t shared = CommonPrefixSize(bare.text, prompted.text);
  const size_t question_end = prompted.turns[0].end;
  const std::string prompt = prompted.text.substr(
      shared < bare.text.size() ? std::min(shared, question_end) : shared);
  layout.headers_ = {HeaderOf(middle->opening, prompt),
                     HeaderOf(last->opening, prompt)};
  if (layout.headers_[0].size() < layout.headers_[1].size()) {
    std::swap(layout.headers_[0], layout.headers_[1]);
  }
  layout.other_headers_ = OtherHeaders(render, tools, prompt);
  layout.ProbeInlineResults(tools, render);
  for (const std::string_view ending :
       {Strip(middle->closing), Strip(last->closing), Strip(last->after),
        middle->closing}) {
    if (ending.empty()) continue;
    layout.end_of_turn_ = ending;
    if (last->closing.find(ending) == kNowhere) {
      layout.end_of_chat_ = Strip(last->closing);
      layout.ProbeChannels(
          tools, render,
          middle->opening.substr(HeaderOf(middle->opening, prompt).size()));
    }
    return layout;
  }
  layout.end_of_turn_ = LeadingTag(middle->after);
  layout.is_ended_by_next_turn_ = true;
  if (!layout.end_of_turn_.empty()) return layout;
  return InvalidArgument(
      "{} prints nothing after an assistant message, so a model could not "
      "learn to stop. End the turn with a token such as eos_token, and check "
      "that the tokenizer has one.",
      name);
}

void TurnLayout::ProbeChannels(const Value& tools, const Renderer& render,
                               std::string_view answer_opening) {
  if (end_of_chat_.empty() || answer_opening.empty() ||
      !ClosingOf(ProbeReasoning("ProbeAnswer"), tools, render)
           .starts_with(end_of_turn_))
    return;
  answer_opening_ = answer_opening;
  end_of_call_ = TrailingTag(ClosingOf(ProbeCall(), tools, render));
}

// What lies between two results shows how one ends and the next starts.
void TurnLayout::ProbeInlineResults(const Value& tools,
                                    const Renderer& render) {
  const auto rendering = render({{{"user", "ProbeQuestion"},
                                  ProbeCall(),
                                  ProbeResult("ProbeResultOne"),
                                  ProbeResult("ProbeResultTwo")},
                                 tools},
                                false);
  const auto turn =
      rendering.ok() ? CutTurn(*rendering, 1, "ProbeResultOne") : std::nullopt;
  if (!turn) return;
  const std::string call = ClosingOf(ProbeCall(), tools, render);
  const std::string_view start = TrailingTag(call);
  const size_t next = turn->closing.find(start);
  if (start.empty() || next >= turn->closing.find("ProbeResultTwo")) return;
  end_of_result_ = TrailingTag(turn->closing.substr(0, next));
  if (!end_of_result_.empty()) end_of_call_ = start;
}

std::vector<std::string> TurnLayout::stop_texts() const {
  std::vector<std::string> texts = {has_channels() ? "" : end_of_turn_,
                                    end_of_chat_, end_of_call_};
  std::erase(texts, "");
  return texts;
}

std::optional<std::string_view> TurnLayout::AnswerIn(
    std::string_view reply) const {
  if (!has_channels()) return reply;
  const size_t at = reply.rfind(answer_opening_);
  if (at == kNowhere) return std::nullopt;
  return reply.substr(at + answer_opening_.size());
}

std::optional<Range> TurnLayout::Reply(std::string_view text,
                                       Range turn) const {
  if (turn.size() == 0) return std::nullopt;
  std::string_view reply = text.substr(turn.begin, turn.size());
  // The first turn's pass may print BOS or a system turn before its header.
  size_t header_end = EndOfHeader(reply, headers_);
  if (header_end == kNowhere) header_end = EndOfHeader(reply, other_headers_);
  if (header_end == kNowhere) return std::nullopt;
  reply.remove_prefix(header_end);

  const int64_t begin = turn.end - std::ssize(reply);
  if (is_ended_by_next_turn_)
    return Range{begin,
                 turn.end + std::ssize(LeadingTag(text.substr(turn.end)))};
  const std::string_view trimmed = StripRight(reply);
  const Range whole = {begin, begin + std::ssize(trimmed)};
  for (const std::string* ending :
       {&end_of_turn_, &end_of_chat_, &end_of_call_}) {
    if (!ending->empty() && trimmed.ends_with(*ending)) return whole;
  }
  const int64_t terminator = std::ssize(end_of_turn_);
  if (text.substr(turn.end).starts_with(end_of_turn_)) {
    return Range{begin, turn.end + terminator};  // Printed after the pass.
  }
  // The last one, since the content may hold the terminator's text too.
  const size_t at = reply.rfind(end_of_turn_);
  if (at == kNowhere) return whole;
  return Range{begin, begin + static_cast<int64_t>(at) + terminator};
}

std::array<Range, 2> TurnLayout::AroundResults(std::string_view text,
                                               Range reply) const {
  const std::string_view own = text.substr(reply.begin, reply.size());
  const size_t first =
      end_of_result_.empty() ? kNowhere : FindText(own, end_of_call_);
  if (first == kNowhere) return {reply};
  const auto past = [&](size_t at, const std::string& tag) {
    return reply.begin + static_cast<int64_t>(at + tag.size());
  };
  // The model writes the first tag, to hand over to the tools.
  const Range calls{reply.begin, past(first, end_of_call_)};
  const size_t last = own.rfind(end_of_result_);
  if (last == kNowhere || last < own.rfind(end_of_call_)) return {calls};
  return {calls, Range{past(last, end_of_result_), reply.end}};
}

}  // namespace lockstep
