#include "data/chat/part_check.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "data/chat/word_match.h"
#include "data/jinja/python_string.h"
#include "data/jinja/value_printer.h"

namespace lockstep {
namespace {

// Digits, which no escaping or change of case alters. An index follows.
constexpr std::string_view kMarkPrefix = "90817263";
constexpr size_t kMarkIndexDigits = 8;

struct PartKind {
  std::string_view name;
  bool is_target = false;  // It is what the example is there to teach.
};

constexpr PartKind kSystemPrompt = {"a system prompt"};
constexpr PartKind kUserMessage = {"a user's message"};
constexpr PartKind kToolResult = {"a tool's result"};
constexpr PartKind kSpeakerName = {"a speaker's name"};
constexpr PartKind kReasoning = {"reasoning"};
constexpr PartKind kContextAnswer = {"an untrained answer"};
constexpr PartKind kContextCall = {"an untrained tool call"};
constexpr PartKind kTrainedAnswer = {"an answer", true};
constexpr PartKind kTrainedCall = {"a tool call", true};
constexpr PartKind kToolName = {"tools"};
constexpr PartKind kToolDescription = {"a tool's description"};
constexpr PartKind kDocument = {"documents"};

struct TracedPart {
  const PartKind* kind;
  Value text;
  bool is_marked = false;
  std::vector<size_t> marks;  // Where its first word ends in the rendered text.
};

// The offset just past the last tag that closes reasoning, or 0.
size_t EndOfReasoning(std::string_view content) {
  size_t end = 0;
  for (const std::string_view tag :
       {"</think>", "</thinking>", ":think>", "[/THINK]", "<channel|>"}) {
    if (const size_t at = content.rfind(tag); at != std::string_view::npos)
      end = std::max(end, at + tag.size());
  }
  return end;
}

// Copies a conversation with a mark after the first word of each part, or of
// each of one kind.
// Ownership: the parts borrow from the conversation.
class PartMarker {
 public:
  explicit PartMarker(const PartKind* only) : only_(only) {}

  Conversation Mark(const Conversation& original) {
    Conversation copy = original;
    for (size_t i = 0; i < copy.messages.size(); ++i)
      MarkMessage(original.messages[i], copy.messages[i]);
    copy.tools = MarkTools(original.tools, /*depth=*/0);
    copy.documents = MarkLeaves(original.documents, kDocument);
    return copy;
  }

  std::vector<TracedPart>& parts() { return parts_; }

 private:
  bool Takes(const PartKind& kind) const {
    return only_ == nullptr || only_ == &kind;
  }

  std::string MarkText(std::string_view text, const PartKind& kind) {
    const std::string_view words = Strip(text);
    std::string marked(text);
    if (words.empty() || !Takes(kind)) return marked;
    marked.insert(
        words.data() - text.data() + EndOfFirstWord(words),
        fmt::format("{}{:0{}}", kMarkPrefix, parts_.size(), kMarkIndexDigits));
    parts_.push_back({&kind, Value::View(words), /*is_marked=*/true});
    return marked;
  }

  template <typename Change>
  static Value MapItems(const Value& container, const Change& change) {
    if (!container.is_dict() && !container.is_list()) return container;
    std::vector<Value> items;
    for (size_t i = 0; i < container.items().size(); ++i) {
      items.push_back(
          change(container.is_dict() ? container.keys()[i].text() : "",
                 container.items()[i]));
    }
    if (container.is_list()) return Value::List(std::move(items));
    return Value::Dict({container.keys().begin(), container.keys().end()},
                       std::move(items));
  }

  Value MarkLeaves(const Value& value, const PartKind& kind) {
    if (value.is_string()) return Value::String(MarkText(value.text(), kind));
    if (value.is_number() && value.kind() != Value::Kind::kBool && Takes(kind))
      parts_.push_back({&kind, Value::String(PrintText(value).value_or(""))});
    return MapItems(value, [&](std::string_view key, const Value& item) {
      // Templates branch on a part's type, and need not print it.
      return key == "type" ? item : MarkLeaves(item, kind);
    });
  }

  Value MarkCalls(const Value& calls, const PartKind& kind) {
    return MapItems(calls, [&](std::string_view, const Value& call) {
      if (!call.is_dict()) return MarkLeaves(call, kind);
      return MapItems(call, [&](std::string_view key, const Value& item) {
        return key == "id" || key == "type" || key == "index"
                   ? item
                   : MarkLeaves(item, kind);
      });
    });
  }

  // A tool is at depth 1, and its "function" at 2.
  Value MarkTools(const Value& value, int depth) {
    return MapItems(value, [&](std::string_view key, const Value& item) {
      if (item.is_string() && key == "description")
        return MarkLeaves(item, kToolDescription);
      if (item.is_string() && key == "name" && depth <= 2)
        return MarkLeaves(item, kToolName);
      return MarkTools(item, depth + 1);
    });
  }

  static const PartKind& KindOfContent(const Message& message) {
    if (message.role == "system") return kSystemPrompt;
    if (message.role == "tool") return kToolResult;
    if (message.role != "assistant") return kUserMessage;
    return message.trained ? kTrainedAnswer : kContextAnswer;
  }

  std::string MarkContent(std::string_view content, const Message& message) {
    const PartKind& kind = KindOfContent(message);
    const size_t cut =
        message.role == "assistant" ? EndOfReasoning(content) : 0;
    const std::string_view reasoning = Strip(content.substr(0, cut));
    const bool has_answer = !Strip(content.substr(cut)).empty() ||
                            message.fields["tool_calls"].Truth();
    // An empty pair of tags holds nothing to lose.
    const std::string start =
        EndOfFirstWord(reasoning) == reasoning.size()
            ? std::string(content.substr(0, cut))
            : MarkText(content.substr(0, cut), has_answer ? kReasoning : kind);
    return start + MarkText(content.substr(cut), kind);
  }

  void MarkMessage(const Message& message, Message& marked) {
    if (message.content)
      marked.content = MarkContent(*message.content, message);
    const bool is_target = message.role == "assistant" && message.trained;
    Value reasoning;
    Value marked_reasoning;
    marked.fields =
        MapItems(message.fields, [&](std::string_view key, const Value& item) {
          if (key == "content") {
            return item.is_string()
                       ? Value::String(MarkContent(item.text(), message))
                       : MarkLeaves(item, KindOfContent(message));
          }
          if (key == "tool_calls")
            return MarkCalls(item, is_target ? kTrainedCall : kContextCall);
          if (key == "name" && message.role != "tool")
            return MarkLeaves(item, kSpeakerName);
          if (std::ranges::count(kReasoningKeys, key) == 0) return item;
          // Some datasets give the same reasoning under two names.
          if (std::exchange(reasoning, item) != item)
            marked_reasoning = MarkLeaves(item, kReasoning);
          return marked_reasoning;
        });
  }

  const PartKind* only_;
  std::vector<TracedPart> parts_;
};

// Notes where each mark is. Returns whether `marked` is `text` but for them,
// which it is not if a mark made the template take another branch.
bool LocateMarks(std::string_view marked, std::string_view text,
                 std::vector<TracedPart>& parts) {
  for (size_t offset = 0;;) {
    const size_t at = FindText(marked, kMarkPrefix);
    if (at == std::string_view::npos) return marked == text.substr(offset);
    if (!text.substr(offset).starts_with(marked.substr(0, at))) return false;
    offset += at;
    marked.remove_prefix(at + kMarkPrefix.size());
    const std::string_view digits = marked.substr(0, kMarkIndexDigits);
    size_t index = parts.size();
    std::from_chars(digits.begin(), digits.end(), index);
    if (index >= parts.size()) return false;
    parts[index].marks.push_back(offset);
    marked.remove_prefix(digits.size());
  }
}

// All parts, or those of one kind. Marks that change the rendering show
// nothing, so each kind is then tried alone, and one that still does is left
// unmarked.
std::vector<TracedPart> TraceParts(const Conversation& conversation,
                                   std::string_view text,
                                   const Renderer& render,
                                   const PartKind* only = nullptr) {
  PartMarker marker(only);
  const absl::StatusOr<std::string> marked = render(marker.Mark(conversation));
  std::vector<TracedPart> parts = std::move(marker.parts());
  if (marked.ok() && LocateMarks(*marked, text, parts)) return parts;
  if (only != nullptr) {
    for (TracedPart& part : parts) part.is_marked = false;
    return parts;
  }
  std::set<const PartKind*> tried;
  std::vector<TracedPart> by_kind;
  for (const TracedPart& part : parts) {
    if (tried.insert(part.kind).second)
      std::ranges::move(TraceParts(conversation, text, render, part.kind),
                        std::back_inserter(by_kind));
  }
  return by_kind;
}

// The offsets at which the part's first word ends, with all the rest after it.
std::vector<size_t> PlacesOf(const TracedPart& part, std::string_view text) {
  const std::string_view words = part.text.text();
  std::vector<size_t> places;
  if (part.is_marked) {
    std::ranges::copy_if(
        part.marks, std::back_inserter(places), [&](size_t at) {
          return StartsWithWordsOf(text.substr(at),
                                   words.substr(EndOfFirstWord(words)));
        });
  } else if (const size_t at = FindWordsOf(text, words);
             at != std::string_view::npos) {
    places.push_back(at);
  }
  return places;
}

bool IsInSpans(size_t word_end, std::span<const Range> spans) {
  const auto end = static_cast<int64_t>(word_end);
  const auto span = std::ranges::lower_bound(spans, end, {}, &Range::end);
  return span != spans.end() && span->begin < end;
}

}  // namespace

Findings FindLostParts(const Conversation& conversation, std::string_view text,
                       std::span<const Range> trained, const Renderer& render) {
  std::set<std::string_view> lost;
  std::set<std::pair<std::string_view, std::string_view>> misplaced;
  bool lost_target = false;
  for (const TracedPart& part : TraceParts(conversation, text, render)) {
    if (lost.contains(part.kind->name)) continue;
    const std::vector<size_t> places = PlacesOf(part, text);
    if (places.empty()) {
      lost.insert(part.kind->name);
      lost_target = lost_target || part.kind->is_target;
      continue;
    }
    if (!part.is_marked) continue;
    const bool is_trained = std::ranges::any_of(
        places, [&](size_t at) { return IsInSpans(at, trained); });
    if (part.kind->is_target && !is_trained)
      misplaced.emplace(part.kind->name, "outside");
    if (part.kind == &kToolResult && is_trained)
      misplaced.emplace(part.kind->name, "inside");
  }
  if (lost.contains(kToolName.name)) lost.erase(kToolDescription.name);

  Findings findings;
  const auto report_loss = [&](Finding::Kind kind, std::string_view parts) {
    findings.push_back(
        {kind, fmt::format("with {} that the chat template drops", parts),
         "Set data.chat_template to one that prints it all, such as chatml, or "
         "change the data."});
  };
  if (lost_target)
    report_loss(
        Finding::Kind::kRefusal,
        absl::StrJoin(std::vector<std::string>(lost.begin(), lost.end()),
                      " and "));
  for (const std::string_view name : lost) {
    if (!lost_target) report_loss(Finding::Kind::kNotice, name);
  }
  for (const auto& [name, side] : misplaced) {
    findings.push_back(
        {Finding::Kind::kNotice,
         fmt::format("with {} that the chat template prints {} what is trained",
                     name, side),
         "Put {% generation %} blocks round just the assistant's own text."});
  }
  return findings;
}

}  // namespace lockstep
