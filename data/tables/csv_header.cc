#include "data/tables/csv_header.h"

#include <algorithm>
#include <array>
#include <optional>

#include "data/jinja/python_string.h"
#include "data/records/record_shape.h"

namespace lockstep {
namespace {

constexpr size_t kMostRowsToHeader = 32;

struct TopRow {
  bool Has(std::string_view name) const {
    return std::ranges::count(names, ChangeCase(name, LetterCase::kLower)) > 0;
  }
  int64_t filled() const {
    return std::ssize(names) - std::ranges::count(names, "");
  }

  CsvHeader place;
  std::vector<std::string> names;  // Its cells, trimmed and in lower case.
  bool follows_gap = false;
};

// Those that are not blank. Arrow cannot read these, since it must first be
// told the separator and needs as many cells in every row.
std::vector<TopRow> ReadTopRows(std::string_view text, size_t at,
                                char separator) {
  std::vector<TopRow> rows;
  bool gap = false;
  for (int64_t number = 1; at < text.size() && rows.size() < kMostRowsToHeader;
       ++at) {
    TopRow row{{at, number, separator}, {""}, gap};
    bool quoted = false;
    bool cell_has_quotes = false;
    for (; at < text.size() && (quoted || text[at] != '\n'); ++at) {
      if (text[at] == '"' &&
          (cell_has_quotes || Strip(row.names.back()).empty())) {
        quoted = !quoted;
        cell_has_quotes = true;
      } else if (text[at] == separator && !quoted) {
        row.names.emplace_back();
        cell_has_quotes = false;
      } else {
        row.names.back() += text[at];
      }
    }
    for (std::string& name : row.names)
      name = ChangeCase(Strip(name), LetterCase::kLower);
    if (at > row.place.offset) ++number;
    gap = row.filled() == 0;
    if (!gap) rows.push_back(std::move(row));
  }
  return rows;
}

bool NamesARecord(const TopRow& row, const std::vector<std::string>& mapped) {
  if (mapped.empty())
    return FitsSomeFormat([&](std::string_view key) { return row.Has(key); });
  return std::ranges::all_of(mapped, [&](const std::string& path) {
    return row.Has(path) || row.Has(path.substr(0, path.find('.')));
  });
}

std::optional<size_t> FindNamedHeader(const std::vector<TopRow>& rows,
                                      const std::vector<std::string>& mapped) {
  int64_t widest_above = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const TopRow& row = rows[i];
    // A cell of the data may read "text", and a title "Messages".
    const bool may_be_data = row.filled() <= widest_above && !row.follows_gap;
    const bool may_be_title = row.filled() == 1 && i + 1 < rows.size() &&
                              rows[i + 1].filled() > 1 &&
                              NamesARecord(rows[i + 1], mapped);
    if (NamesARecord(row, mapped) && !may_be_data && !may_be_title) return i;
    widest_above = std::max(widest_above, row.filled());
  }
  return std::nullopt;
}

// Passes over the titles that a spreadsheet has padded with separators.
size_t GuessHeader(const std::vector<TopRow>& rows) {
  const auto is_title = [](const TopRow& row) {
    return row.filled() == 1 && row.names.size() > 1 && !row.names[0].empty();
  };
  const auto header = std::ranges::find_if_not(rows, is_title);
  return header == rows.end() ? 0 : header - rows.begin();
}

}  // namespace

CsvHeader FindCsvHeader(std::string_view start, std::string_view separators,
                        const std::vector<std::string>& mapped_paths) {
  size_t begin = 0;
  if (start.starts_with("sep=") && start.find('\n') == 5) {
    separators = start.substr(4, 1);
    begin = 6;
  }
  CsvHeader best{begin, 1, separators.front()};
  // Rightly named and split, then nearest to the top, then with the most cells.
  std::optional<std::array<int64_t, 3>> best_rank;
  for (const char separator : separators) {
    const std::vector<TopRow> rows = ReadTopRows(start, begin, separator);
    if (rows.empty()) continue;
    const std::optional<size_t> named = FindNamedHeader(rows, mapped_paths);
    const TopRow& header = rows[named.value_or(GuessHeader(rows))];
    const bool is_split = named && header.names.size() > 1;
    const std::array<int64_t, 3> rank = {(named ? 1 : 0) + (is_split ? 1 : 0),
                                         named ? -header.place.row : 0,
                                         std::ssize(header.names)};
    if (best_rank && rank <= *best_rank) continue;
    best = header.place;
    best_rank = rank;
  }
  return best;
}

std::string KeyOfHeader(const std::string& header) {
  constexpr std::array kKnown = {
      "chosen",      "completion", "conversations", "input",  "input_ids",
      "instruction", "labels",     "messages",      "output", "prompt",
      "rejected",    "system",     "text"};
  const std::string name(Strip(header));
  const std::string lower = ChangeCase(name, LetterCase::kLower);
  return std::ranges::count(kKnown, lower) > 0 ? lower : name;
}

}  // namespace lockstep
