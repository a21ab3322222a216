#pragma once

#include <string>

#include "base/json.h"

namespace lockstep {

inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxSize = 1 << 24;

// Typed access to a JSON object, where a key that is absent or null takes a
// default. After a wrong value it returns defaults, and keeps the first error.
class ConfigKeys {
 public:
  ConfigKeys(const Json& object, absl::Status& status)
      : object_(object), status_(status) {}

  const Json& operator[](const std::string& key) const {
    return Member(object_, key);
  }
  bool IsExplicitNull(const std::string& key) const {
    return object_.contains(key) && (*this)[key].is_null();
  }
  ConfigKeys Child(const std::string& key) const {
    return {(*this)[key], status_};
  }

  void Refuse(const std::string& key, std::string_view reason) const {
    status_.Update(InvalidArgument("\"{}\" is {:.60}, but {}.", key,
                                   (*this)[key].dump(), reason));
  }

  int Integer(const std::string& key, int fallback, int least = 1,
              int most = kMaxSize) const {
    const Json& value = (*this)[key];
    if (value.is_number_integer() && value >= least && value <= most)
      return value;
    if (!value.is_null())
      Refuse(key, fmt::format("it must be a whole number from {} to {}", least,
                              most));
    return fallback;
  }

  double Number(const std::string& key, double fallback) const {
    const Json& value = (*this)[key];
    if (value.is_number() && value >= 0) return value;
    if (!value.is_null()) Refuse(key, "it must be a number, 0 or more");
    return fallback;
  }

  // For a key with no default.
  double Positive(const std::string& key) const {
    const double value = Number(key, 0);
    if (value <= 0) Refuse(key, "it must be a number above 0");
    return value;
  }

  double Positive(const std::string& key, double fallback) const {
    return (*this)[key].is_null() ? fallback : Positive(key);
  }

  bool Flag(const std::string& key, bool fallback) const {
    const Json& value = (*this)[key];
    if (value.is_boolean()) return value;
    if (!value.is_null()) Refuse(key, "it must be true or false");
    return fallback;
  }

  std::string Text(const std::string& key, const std::string& fallback) const {
    const Json& value = (*this)[key];
    if (value.is_string()) return value;
    if (!value.is_null()) Refuse(key, "it must be a string");
    return fallback;
  }

  void RequireDefault(const std::string& key, const Json& supported) const {
    if ((*this)[key].is_null() || (*this)[key] == supported) return;
    Refuse(key, fmt::format("Lockstep supports only {}", supported.dump()));
  }

 private:
  const Json& object_;
  absl::Status& status_;
};

}  // namespace lockstep
