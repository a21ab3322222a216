#include "data/record_encoder.h"

#include <algorithm>

#include "data/jinja/python_string.h"
#include "data/records/preference_data.h"

namespace lockstep {
namespace {

using PieceKind = EncodedPiece::Kind;

void MarkStart(size_t begin, std::vector<MarkedToken>& out) {
  if (begin < out.size()) out[begin] = (out[begin] & kIdMask) | kStartsDocument;
}

void DropRepeats(Findings& findings) {
  for (Finding& finding : std::exchange(findings, {})) {
    if (std::ranges::count(findings, finding) == 0)
      findings.push_back(std::move(finding));
  }
}

int32_t IdIn(MarkedToken token) {
  return static_cast<int32_t>(token & kIdMask);
}

}  // namespace

absl::StatusOr<EncodedPiece> RecordEncoder::Encode(
    const CorpusItem& item, std::vector<MarkedToken>& out) {
  EncodedPiece piece{.file = item.file, .line = item.record.line};
  const auto placed = [&](const absl::Status& status) {
    return status.ok() ? status : WithContext(PlaceOf(piece), status);
  };
  const size_t begin = out.size();
  findings_.clear();
  if (item.record.is_plain_text) {
    RETURN_IF_ERROR(placed(CheckCodec(Document{})));
    RETURN_IF_ERROR(
        placed(AddText(item.record.bytes, item.first, item.last, out)));
    piece.findings = std::move(findings_);
    piece.is_plain_text = true;
    return piece;
  }
  const absl::StatusOr<std::vector<Example>> examples = Parse(item);
  absl::Status status = examples.status();
  for (size_t i = 0; status.ok() && i < examples->size(); ++i) {
    // No fault of this record's, so never a reason to skip it.
    RETURN_IF_ERROR(placed(CheckCodec((*examples)[i])));
    piece.rejected_begin = out.size() - begin;
    const absl::StatusOr<PieceKind> kind = Add((*examples)[i], out);
    piece.kind = kind.value_or(PieceKind::kSkipped);
    status = placed(kind.status());
  }
  if (corpus_.options.holds_pairs) DropRepeats(findings_);
  RETURN_IF_ERROR(Judge(status, piece));
  if (piece.kind == PieceKind::kSkipped) out.resize(begin);
  return piece;
}

absl::StatusOr<std::vector<Example>> RecordEncoder::Parse(
    const CorpusItem& item) {
  const std::string& path = corpus_.paths[item.file];
  if (corpus_.options.holds_pairs)
    return ParsePair(item.record, corpus_.options.fields, path, findings_);
  std::vector<Example> one;
  ASSIGN_OR_RETURN(one.emplace_back(),
                   ParseRecord(item.record, corpus_.options, path, findings_));
  return one;
}

absl::Status RecordEncoder::Judge(const absl::Status& status,
                                  EncodedPiece& piece) {
  const bool skips = corpus_.options.skips_bad_records;
  const auto refusal =
      std::ranges::find(findings_, Finding::Kind::kRefusal, &Finding::kind);
  const bool refused = refusal != findings_.end();
  if (refused && !skips) {
    const absl::Status error =
        InvalidArgument("{}: this is an example {}. {}", PlaceOf(piece),
                        refusal->what, refusal->advice);
    return refusal->found_pairs ? WithFoundPairs(error) : error;
  }
  if (!status.ok() && !skips) return status;
  if (refused) {
    piece.findings = {
        {Finding::Kind::kNotice, refusal->what + ", and left out"}};
  } else if (!status.ok()) {
    piece.findings = {{Finding::Kind::kNotice,
                       "that could not be read, and left out",
                       MessageOf(status)}};
  } else {
    piece.findings = std::move(findings_);
    return absl::OkStatus();
  }
  piece.kind = PieceKind::kSkipped;
  return absl::OkStatus();
}

std::string RecordEncoder::PlaceOf(const EncodedPiece& piece) const {
  return PlaceOfRecord(corpus_.paths[piece.file], piece.line);
}

absl::Status RecordEncoder::CheckCodec(const Example& example) const {
  if (std::holds_alternative<Conversation>(example))
    return codec_.chat.status();
  if (std::holds_alternative<Tokenized>(example) ||
      codec_.tokenizer->end_of_text())
    return absl::OkStatus();
  return InvalidArgument(
      "the tokenizer has no end-of-text token. Set eos_token in its "
      "tokenizer_config.json.");
}

absl::StatusOr<PieceKind> RecordEncoder::Add(const Example& example,
                                             std::vector<MarkedToken>& out) {
  if (const auto* document = std::get_if<Document>(&example)) {
    RETURN_IF_ERROR(
        AddText(document->text, /*first=*/true, /*last=*/true, out));
    return PieceKind::kText;
  }
  if (const auto* pair = std::get_if<Completion>(&example)) {
    RETURN_IF_ERROR(AddCompletion(*pair, out));
    return PieceKind::kCompletion;
  }
  if (const auto* record = std::get_if<Tokenized>(&example)) {
    AddIds(*record, out);
    return record->has_mask ? PieceKind::kCompletion : PieceKind::kText;
  }
  RETURN_IF_ERROR(AddChat(std::get<Conversation>(example), out));
  return PieceKind::kChat;
}

absl::Status RecordEncoder::AddText(std::string_view text, bool first,
                                    bool last, std::vector<MarkedToken>& out) {
  if (first && last && text.empty()) return absl::OkStatus();
  ids_.clear();
  RETURN_IF_ERROR(encoder_.Encode(text, ids_, {.continues = !first}));
  const size_t begin = out.size();
  // Doubling would waste as much again on a very long text.
  if (ids_.size() > out.capacity())
    out.reserve(begin + ids_.size() + codec_.tokenizer->prefix().size() + 1);
  for (const int32_t id : ids_) out.push_back(id | kTrained);
  if (last) AddEndOfText(begin, out);
  if (first) AddPrefix(begin, kTrained, out);
  return absl::OkStatus();
}

absl::Status RecordEncoder::AddCompletion(const Completion& pair,
                                          std::vector<MarkedToken>& out) {
  const size_t begin = out.size();
  const std::string text = pair.prompt + pair.completion;
  RETURN_IF_ERROR(
      AddSpans({text, {{std::ssize(pair.prompt), std::ssize(text)}}}, out));
  AddEndOfText(begin, out);
  AddPrefix(begin, /*marks=*/0, out);
  return absl::OkStatus();
}

// The template writes BOS itself.
absl::Status RecordEncoder::AddChat(const Conversation& conversation,
                                    std::vector<MarkedToken>& out) {
  ASSIGN_OR_RETURN(const TrainingText text,
                   codec_.chat->RenderForTraining(conversation));
  findings_.insert(findings_.end(), text.findings.begin(), text.findings.end());
  const size_t begin = out.size();
  RETURN_IF_ERROR(AddSpans(text, out));
  NoteDoubledMarkers();
  MarkStart(begin, out);
  return absl::OkStatus();
}

void RecordEncoder::AddIds(const Tokenized& record,
                           std::vector<MarkedToken>& out) {
  constexpr size_t kComparedBytes = 16;
  ids_.clear();
  for (const auto& [id, trained, starts_example] : record.tokens) {
    out.push_back(id | (starts_example || ids_.empty() ? kStartsDocument
                        : trained                      ? kTrained
                                                       : 0));
    ids_.push_back(id);
  }
  const std::string_view start = Strip(record.text).substr(0, kComparedBytes);
  if (start.empty() ||
      codec_.tokenizer->Decode(ids_).find(start) != std::string::npos)
    return;
  findings_.push_back({Finding::Kind::kNotice,
                       "whose `input_ids` do not spell its `text`",
                       "If they come from another tokenizer than the model's, "
                       "set the source's `format` to json_text."});
}

// The text is tokenized whole, as it will be when the model is served. A token
// is trained if any of its bytes is.
absl::Status RecordEncoder::AddSpans(const TrainingText& text,
                                     std::vector<MarkedToken>& out) {
  ids_.clear();
  ends_.clear();
  RETURN_IF_ERROR(encoder_.Encode(text.text, ids_, {.ends = &ends_}));
  auto span = text.trained.begin();
  int64_t begin = 0;
  for (size_t i = 0; i < ids_.size(); ++i) {
    // Tokens that share a character all end where it does.
    if (i > 0 && ends_[i] > ends_[i - 1]) begin = ends_[i - 1];
    while (span != text.trained.end() && span->end <= begin) ++span;
    const bool trained = span != text.trained.end() && span->begin < ends_[i];
    out.push_back(ids_[i] | (trained ? kTrained : 0));
  }
  return absl::OkStatus();
}

void RecordEncoder::AddPrefix(size_t begin, MarkedToken marks,
                              std::vector<MarkedToken>& out) {
  const std::span<const int32_t> prefix = codec_.tokenizer->prefix();
  const auto start = out.begin() + static_cast<int64_t>(begin);
  const bool has_prefix =
      out.size() - begin > prefix.size() &&
      std::ranges::equal(prefix, std::span(start, prefix.size()), {}, {}, IdIn);
  if (!has_prefix) {
    const auto added = out.insert(start, prefix.begin(), prefix.end());
    for (MarkedToken& token : std::span(added, prefix.size())) token |= marks;
  }
  MarkStart(begin, out);
}

void RecordEncoder::AddEndOfText(size_t begin, std::vector<MarkedToken>& out) {
  const MarkedToken end =
      codec_.tokenizer->end_of_text().value_or(0) | kTrained;
  if (out.size() == begin || out.back() != end) out.push_back(end);
}

// Which of two the user meant to keep is not clear, so both stay.
void RecordEncoder::NoteDoubledMarkers() {
  const Tokenizer& tokenizer = *codec_.tokenizer;
  const std::optional<int32_t> end_of_turn =
      tokenizer.IdOf(codec_.chat->end_of_turn());
  const auto is_end = [&](int32_t id) {
    return id == tokenizer.end_of_text() || id == end_of_turn;
  };
  const std::optional<int32_t> bos = tokenizer.IdOf(tokenizer.bos_token());
  const auto doubled =
      std::ranges::adjacent_find(ids_, [&](int32_t a, int32_t b) {
        return tokenizer.IsAdded(a) &&
               (a == b ? a == bos || is_end(a)
                       : a == tokenizer.end_of_text() && b == end_of_turn);
      });
  if (doubled == ids_.end()) return;
  findings_.push_back(
      {Finding::Kind::kNotice, "with a BOS or EOS token twice in a row",
       "The chat template adds these, so remove them from the messages."});
}

}  // namespace lockstep
