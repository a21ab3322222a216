#include "data/jinja/value_printer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/jinja/python_string.h"

namespace lockstep {
namespace {

using Kind = Value::Kind;

std::string PrintNumber(const Value& number) {
  if (number.is_integral()) return std::to_string(number.integer());
  if (std::isnan(number.real())) return "nan";
  std::string text = fmt::format("{}", number.real());
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

void AppendJsonString(std::string_view text, bool ascii, std::string& out) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t\b\f";
  constexpr std::string_view kLetters = "\"\\nrtbf";
  out += '"';
  while (!text.empty()) {
    const TakenCharacter next = TakeCharacter(text);
    const char32_t code = next.code;
    if (code >= 0x20 && code != '"' && code != '\\' &&
        (!ascii || code < 0x7F)) {
      out += next.bytes;
    } else if (const size_t at = kEscaped.find(next.bytes[0]);
               at != std::string_view::npos) {
      out += {'\\', kLetters[at]};
    } else if (code < 0x10000) {
      out += fmt::format("\\u{:04x}", uint32_t{code});
    } else {
      out += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0U + (code >> 10),
                         0xDC00U + (code & 0x3FF));
    }
  }
  out += '"';
}

bool AppendJson(const Value& value, const JsonStyle& style, int level,
                std::string& out);

bool AppendJsonContainer(const Value& value, const JsonStyle& style, int level,
                         std::string& out) {
  const auto break_line = [&](int indents) {
    if (!style.indent || value.items().empty()) return;
    out += '\n';
    for (int i = 0; i < indents; ++i) out += *style.indent;
  };
  std::vector<size_t> order(value.items().size());
  std::iota(order.begin(), order.end(), 0);
  if (style.sort_keys && value.is_dict()) {
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) {
      return value.keys()[a].text() < value.keys()[b].text();
    });
  }
  out += value.is_dict() ? '{' : '[';
  for (const size_t i : order) {
    if (i != order.front()) out += style.item_separator;
    break_line(level + 1);
    if (value.is_dict()) {
      const Value& key = value.keys()[i];
      AppendJsonString(key.is_string() ? key.text() : PrintNumber(key),
                       style.ensure_ascii, out);
      out += style.key_separator;
    }
    if (!AppendJson(value.items()[i], style, level + 1, out)) return false;
  }
  break_line(level);
  out += value.is_dict() ? '}' : ']';
  return true;
}

bool AppendJson(const Value& value, const JsonStyle& style, int level,
                std::string& out) {
  if (value.is_list() || value.is_dict()) {
    return AppendJsonContainer(value, style, level, out);
  }
  if (value.kind() == Kind::kNone) {
    out += "null";
  } else if (value.kind() == Kind::kBool) {
    out += value.Truth() ? "true" : "false";
  } else if (value.is_string()) {
    AppendJsonString(value.text(), style.ensure_ascii, out);
  } else if (value.is_number() && std::isfinite(value.real())) {
    out += PrintNumber(value);
  } else {
    return false;
  }
  return true;
}

void AppendQuoted(std::string_view text, std::string& out) {
  const bool prefer_double =
      text.find('\'') != text.npos && text.find('"') == text.npos;
  const char quote = prefer_double ? '"' : '\'';
  out += quote;
  while (!text.empty()) {
    const TakenCharacter next = TakeCharacter(text);
    const uint32_t code = next.code;
    if (next.bytes[0] == quote || code == '\\') out += '\\';
    if (IsPrintable(code)) {
      out += next.bytes;
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (code < 0x100) {
      out += fmt::format("\\x{:02x}", code);
    } else {
      out += code < 0x10000 ? fmt::format("\\u{:04x}", code)
                            : fmt::format("\\U{:08x}", code);
    }
  }
  out += quote;
}

bool AppendRepr(const Value& value, std::string& out) {
  if (!value.has_value()) {
    out += value.is_defined() ? "None" : "Undefined";
  } else if (value.kind() == Kind::kBool) {
    out += value.Truth() ? "True" : "False";
  } else if (value.is_number()) {
    out += PrintNumber(value);
  } else if (value.is_string()) {
    AppendQuoted(value.text(), out);
  } else if (value.is_list() || value.is_dict()) {
    const bool tuple = value.kind() == Kind::kTuple;
    const std::string_view ends = value.is_dict() ? "{}" : tuple ? "()" : "[]";
    out += ends[0];
    for (size_t i = 0; i < value.items().size(); ++i) {
      if (i > 0) out += ", ";
      if (value.is_dict()) {
        AppendRepr(value.keys()[i], out);
        out += ": ";
      }
      if (!AppendRepr(value.items()[i], out)) return false;
    }
    if (tuple && value.items().size() == 1) out += ',';
    out += ends[1];
  } else {
    return false;
  }
  return true;
}

}  // namespace

std::optional<std::string> PrintJson(const Value& value,
                                     const JsonStyle& style) {
  std::string out;
  if (!AppendJson(value, style, 0, out)) return std::nullopt;
  return out;
}

std::optional<std::string> PrintText(const Value& value) {
  if (value.is_string()) return std::string(value.text());
  std::string out;
  if (value.is_defined() && !AppendRepr(value, out)) return std::nullopt;
  return out;
}

}  // namespace lockstep
