#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "data/finding.h"
#include "data/jinja/value.h"

namespace lockstep {

// Null, or an empty string, list or object, with which tables fill the columns
// that a row lacks.
bool IsFiller(const Value& value);

// Hands out the values of a record, and remembers which were taken.
// Ownership: borrows the record. What it returns lives as long as both do.
class RecordKeys {
 public:
  explicit RecordKeys(const Value& record) : record_(record) {}

  // The value at a dotted path, in which numbers index arrays. A key that
  // itself has dots in it wins over the path, and a path may lead into a cell's
  // JSON. Undefined if there is none.
  const Value& Take(std::string_view path);

  // The first value that is not filler, has not been taken, and has this name
  // in any case. `name` is in lower case. Undefined if there is none.
  const Value& Peek(std::string_view name) const;
  const Value& TakeAnyCase(std::string_view name);

  // Adds each key that holds something and was not taken.
  void NoteUnused(Findings& findings) const;

  // For errors: `it has "a", "b" (null)`.
  std::string Describe() const;

 private:
  void NoteUnusedIn(const Value& container, const std::string& path,
                    Findings& findings) const;

  const Value& record_;
  std::set<const Value*> taken_;
  std::set<const Value*> entered_;  // Those on the way to one that was taken.
  std::map<const Value*, Value> unwrapped_;  // Of those, the ones in text.
};

}  // namespace lockstep
