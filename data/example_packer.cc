#include "data/example_packer.h"

#include <algorithm>

namespace lockstep {

absl::Status ExamplePacker::Add(std::span<const MarkedToken> example) {
  const auto row = std::ranges::find_if(open_, [&](const auto& tokens) {
    return tokens.size() + example.size() <= row_length_;
  });
  std::vector<MarkedToken>& tokens =
      row == open_.end() ? open_.emplace_back() : *row;
  tokens.insert(tokens.end(), example.begin(), example.end());
  return open_.size() > max_open_rows_ ? CloseOldest() : absl::OkStatus();
}

absl::Status ExamplePacker::Finish() {
  while (!open_.empty()) RETURN_IF_ERROR(CloseOldest());
  return absl::OkStatus();
}

absl::Status ExamplePacker::CloseOldest() {
  std::vector<MarkedToken> row = std::move(open_.front());
  open_.pop_front();
  row.resize(row_length_, kStartsDocument);
  return sink_(row);
}

}  // namespace lockstep
