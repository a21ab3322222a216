#include "data/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "data/jinja/call_arguments.h"
#include "data/jinja/operators.h"
#include "data/jinja/order_filters.h"
#include "data/jinja/python_string.h"
#include "data/jinja/text_filters.h"
#include "data/jinja/value_printer.h"

namespace lockstep::jinja {
namespace {

using Kind = Value::Kind;
constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kByNameOnly = kNowhere;

Value ListOf(std::span<const Value> items, Budget& budget) {
  return budget.Admit(Value::List({items.begin(), items.end()}));
}

// String methods.

// A filter is the method of that name, applied to its subject as printed.
template <Value (*Method)(const Call&)>
Value OnText(const Call& call) {
  return Method({Stringify(call.subject, call.budget), call.arguments,
                 call.names, call.budget});
}

template <std::string_view (*Stripper)(std::string_view, StripSet)>
Value Stripped(const Call& call) {
  const std::string_view text = TextOf(call.subject, call.budget);
  StripSet set;
  if (const Value& chars = call.Argument(0, "chars"); chars.has_value()) {
    set = TextOf(chars, call.budget);
    call.budget.Scan(text.size() * set->size());
  }
  return call.subject.Substring(Stripper(text, set));
}

template <LetterCase Case>
Value Cased(const Call& call) {
  return call.budget.Admit(
      Value::String(ChangeCase(TextOf(call.subject, call.budget), Case)));
}

template <bool AtStart>
Value HasAffix(const Call& call) {
  const Value& given = call.Argument(0);
  if (!call.subject.is_string()) TextOf(call.subject, call.budget);
  const std::string_view text = call.subject.text();
  for (const Value& choice :
       given.kind() == Kind::kTuple ? given.items() : std::span(&given, 1)) {
    call.budget.Spend(1);
    const std::string_view affix = TextOf(choice, call.budget);
    if (AtStart ? text.starts_with(affix) : text.ends_with(affix)) {
      return Value::Bool(true);
    }
  }
  return Value::Bool(false);
}

size_t FindSpace(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    if (IsSpace(TakeCharacter(rest).code)) return at;
  }
  return kNowhere;
}

Value Split(const Call& call) {
  std::string_view rest = TextOf(call.subject, call.budget);
  const Value& given = call.Argument(0, "sep");
  const bool by_space = !given.has_value();
  const std::string_view separator = by_space ? "" : TextOf(given, call.budget);
  if (!by_space && separator.empty()) Fail("split needs a separator");
  const int64_t most = IntegerOr(call.Argument(1, "maxsplit"), -1);
  std::vector<Value> parts;
  while (true) {
    if (by_space) rest = StripLeft(rest);
    if (by_space && rest.empty()) break;
    size_t at = by_space ? FindSpace(rest) : FindText(rest, separator);
    if (std::ssize(parts) == most) at = kNowhere;
    call.budget.CheckSize(parts.size() * sizeof(Value));
    parts.push_back(call.subject.Substring(rest.substr(0, at)));
    if (at == kNowhere) break;
    rest.remove_prefix(at + separator.size());
  }
  return call.budget.Admit(Value::List(std::move(parts)));
}

Value Replace(const Call& call) {
  std::string_view rest = TextOf(call.subject, call.budget);
  const std::string_view old = TextOf(call.Argument(0), call.budget);
  const std::string_view fresh = TextOf(call.Argument(1), call.budget);
  if (old.empty()) Unsupported("replacing the empty string");
  const int64_t most = IntegerOr(call.Argument(2, "count"), -1);
  std::string result;
  for (int64_t done = 0; done != most; ++done) {
    const size_t at = FindText(rest, old);
    if (at == kNowhere) break;
    call.budget.Spend(1);
    call.budget.CheckSize(result.size());
    result.append(rest.substr(0, at)).append(fresh);
    rest.remove_prefix(at + old.size());
  }
  result += rest;
  return call.budget.Admit(Value::String(std::move(result)));
}

Value Joined(const Value& parts, const Value& separator, Budget& budget) {
  const Value list = Elements(parts, budget);
  std::string result;
  for (const Value& part : list.items()) {
    budget.Spend(1);
    budget.CheckSize(result.size());
    if (&part != list.items().data()) result += TextOf(separator, budget);
    result += Stringify(part, budget).text();
  }
  return budget.Admit(Value::String(std::move(result)));
}

Value JoinMethod(const Call& call) {
  return Joined(call.Argument(0), call.subject, call.budget);
}

// Dict methods.

Value Items(const Call& call) {
  const Value& dict = DictOf(call.subject);
  call.budget.Spend(4 * dict.keys().size());
  std::vector<Value> pairs;
  for (size_t i = 0; i < dict.keys().size(); ++i) {
    pairs.push_back(
        Value::List({dict.keys()[i], dict.items()[i]}, Kind::kTuple));
  }
  return call.budget.Admit(Value::List(std::move(pairs)));
}

Value Keys(const Call& call) {
  return ListOf(DictOf(call.subject).keys(), call.budget);
}

Value Values(const Call& call) {
  return ListOf(DictOf(call.subject).items(), call.budget);
}

Value Get(const Call& call) {
  Value found = Item(DictOf(call.subject), call.Argument(0), call.budget);
  if (found.is_defined()) return found;
  return call.arguments.size() > 1 ? call.Argument(1) : Value::None();
}

// Filters.

Value ItemsFilter(const Call& call) {
  return call.subject.is_defined() ? Items(call) : Value::List({});
}

Value JoinFilter(const Call& call) {
  return Joined(call.subject, Stringify(call.Argument(0, "d"), call.budget),
                call.budget);
}

Value Length(const Call& call) {
  const Value& value = call.subject;
  if (value.is_string()) {
    return Value::Integer(CountCharacters(TextOf(value, call.budget)));
  }
  if (value.is_defined() && !value.is_list() && !value.is_dict()) {
    Fail("{} has no length", value.Describe());
  }
  return Value::Integer(std::ssize(value.items()));
}

Value AsString(const Call& call) {
  return Stringify(call.subject, call.budget);
}

Value Safe(const Call& call) { return AsString(call).AsMarkup(); }

Value AsList(const Call& call) {
  return ListOf(Elements(call.subject, call.budget).items(), call.budget);
}

template <int Index>
Value ElementAt(const Call& call) {
  return Item(Elements(call.subject, call.budget), Value::Integer(Index),
              call.budget);
}

Value Reverse(const Call& call) {
  const Value& value = call.subject;
  return Slice(value.is_string() ? value : Elements(value, call.budget),
               Value::None(), Value::None(), Value::Integer(-1), call.budget);
}

Value Default(const Call& call) {
  const bool keep = call.Argument(1, "boolean").Truth()
                        ? call.subject.Truth()
                        : call.subject.is_defined();
  if (keep) return call.subject;
  return call.arguments.empty() ? Value::View("")
                                : call.Argument(0, "default_value");
}

Value ToJson(const Call& call) {
  // Each of these is repeated for every item, so a long one could fill memory.
  constexpr int64_t kMaxPaddingBytes = 16;
  const auto padding = [&](const Value& value) {
    const std::string_view text = TextOf(value, call.budget);
    if (std::ssize(text) > kMaxPaddingBytes) {
      Unsupported("so long an indent or separator");
    }
    return std::string(text);
  };
  JsonStyle style = {.sort_keys = call.Argument(3, "sort_keys").Truth(),
                     .ensure_ascii = call.Argument(0, "ensure_ascii").Truth()};
  if (const Value& indent = call.Argument(1, "indent"); indent.has_value()) {
    style.indent = padding(indent.is_string()
                               ? indent
                               : Apply(Operator::kMultiply, Value::View(" "),
                                       indent, call.budget));
    style.item_separator = ",";
  }
  if (const Value& pair = call.Argument(2, "separators"); pair.has_value()) {
    if (pair.items().size() != 2) Fail("tojson takes two separators");
    style.item_separator = padding(pair.items()[0]);
    style.key_separator = padding(pair.items()[1]);
  }
  RequireDefined(call.subject);
  call.budget.Scan(call.subject.weight());
  std::optional<std::string> json = PrintJson(call.subject, style);
  if (!json) Fail("tojson was given something that JSON cannot hold");
  return call.budget.Admit(Value::String(*std::move(json)));
}

// Runs the builtin that argument `position` names, with the later arguments.
Value Delegate(Builtin::Kind kind, const Value& subject, const Call& call,
               size_t position) {
  const std::string_view name = TextOf(call.Argument(position), call.budget);
  if (name == "map") Unsupported("mapping the filter 'map'");
  const std::span<const Value> rest = call.arguments.subspan(position + 1);
  return RequireBuiltin(kind, name, rest.size(), {})
      .run({subject, rest, {}, call.budget});
}

Value ElementsIfAny(const Call& call) {
  return Elements(call.subject.Truth() ? call.subject : Value(), call.budget);
}

template <bool Keep, bool ByAttribute>
Value Select(const Call& call) {
  constexpr size_t kTestPosition = ByAttribute ? 1 : 0;
  const Value list = ElementsIfAny(call);
  std::vector<Value> kept;
  for (const Value& item : list.items()) {
    call.budget.Spend(4);
    Value verdict =
        ByAttribute ? AttributeAt(item, call.Argument(0), call.budget) : item;
    if (call.arguments.size() > kTestPosition) {
      verdict = Delegate(Builtin::Kind::kTest, verdict, call, kTestPosition);
    }
    if (verdict.Truth() == Keep) kept.push_back(item);
  }
  return Value::List(std::move(kept));
}

Value Map(const Call& call) {
  const Value& path = call.Argument(kByNameOnly, "attribute");
  const Value list = ElementsIfAny(call);
  std::vector<Value> results;
  for (const Value& item : list.items()) {
    call.budget.Spend(4);
    results.push_back(path.is_defined()
                          ? AttributeAt(item, path, call.budget)
                          : Delegate(Builtin::Kind::kFilter, item, call, 0));
  }
  return call.budget.Admit(Value::List(std::move(results)));
}

// Tests.

template <Kind... Kinds>
Value IsAnyOf(const Call& call) {
  return Value::Bool(((call.subject.kind() == Kinds) || ...));
}

constexpr auto kIsIterable = IsAnyOf<Kind::kUndefined, Kind::kString,
                                     Kind::kList, Kind::kTuple, Kind::kDict>;

Value IsDefined(const Call& call) {
  return Value::Bool(call.subject.is_defined());
}

template <bool Truth>
Value IsExactly(const Call& call) {
  return Value::Bool(call.subject.kind() == Kind::kBool &&
                     call.subject.Truth() == Truth);
}

template <int Remainder>
Value HasParity(const Call& call) {
  return Value::Bool(Apply(Operator::kModulo, call.subject, Value::Integer(2),
                           call.budget) == Value::Integer(Remainder));
}

template <Operator Op>
Value Compares(const Call& call) {
  return Apply(Op, call.subject, call.Argument(0), call.budget);
}

// Functions.

Value RaiseException(const Call& call) {
  Fail("the template refuses this conversation: \"{}\"",
       Stringify(call.Argument(0, "message"), call.budget).text());
}

// Always 26 July 2024, so that a resumed run sees the same tokens.
Value StrftimeNow(const Call& call) {
  const std::string format(TextOf(call.Argument(0, "format"), call.budget));
  const std::tm date = {.tm_mday = 26,
                        .tm_mon = 6,
                        .tm_year = 2024 - 1900,
                        .tm_wday = 5,
                        .tm_yday = 207,
                        .tm_isdst = -1,
                        .tm_zone = ""};
  std::array<char, 256> text = {};
  call.budget.Spend(text.size());
  const size_t size =
      std::strftime(text.data(), text.size(), format.c_str(), &date);
  return Value::String({text.data(), size});
}

Value MakeRange(const Call& call) {
  const IntegerRange range = IntegerRange::Of(call);
  std::vector<Value> items(range.size);
  for (int64_t i = 0; i < range.size; ++i) items[i] = range[i];
  return call.budget.Admit(Value::List(std::move(items)));
}

constexpr auto kFilter = Builtin::Kind::kFilter;
constexpr auto kTest = Builtin::Kind::kTest;
constexpr auto kMethod = Builtin::Kind::kMethod;
constexpr auto kFunction = Builtin::Kind::kFunction;

constexpr Builtin kBuiltins[] = {
    {kFilter, "capitalize", 0, "", OnText<Cased<LetterCase::kCapitalized>>},
    {kFilter, "count", 0, "", Length},
    {kFilter, "d", 2, " default_value boolean ", Default},
    {kFilter, "default", 2, " default_value boolean ", Default},
    {kFilter, "dictsort", 3, " case_sensitive by reverse ", DictSortFilter},
    {kFilter, "first", 0, "", ElementAt<0>},
    {kFilter, "indent", 3, " width first blank ", IndentFilter},
    {kFilter, "int", 1, " default ", IntFilter},
    {kFilter, "items", 0, "", ItemsFilter},
    {kFilter, "join", 1, " d ", JoinFilter},
    {kFilter, "last", 0, "", ElementAt<-1>},
    {kFilter, "length", 0, "", Length},
    {kFilter, "list", 0, "", AsList},
    {kFilter, "lower", 0, "", OnText<Cased<LetterCase::kLower>>},
    {kFilter, "map", 4, " attribute ", Map},
    {kFilter, "max", 2, " case_sensitive attribute ", MaxFilter},
    {kFilter, "min", 2, " case_sensitive attribute ", MinFilter},
    {kFilter, "reject", 2, "", Select<false, false>},
    {kFilter, "rejectattr", 3, "", Select<false, true>},
    {kFilter, "replace", 3, " count ", OnText<Replace>},
    {kFilter, "reverse", 0, "", Reverse},
    {kFilter, "safe", 0, "", Safe},
    {kFilter, "select", 2, "", Select<true, false>},
    {kFilter, "selectattr", 3, "", Select<true, true>},
    {kFilter, "sort", 3, " reverse case_sensitive attribute ", SortFilter},
    {kFilter, "string", 0, "", AsString},
    {kFilter, "title", 0, "", TitleFilter},
    {kFilter, "tojson", 4, " ensure_ascii indent separators sort_keys ",
     ToJson},
    {kFilter, "trim", 1, " chars ", OnText<Stripped<Strip>>},
    {kFilter, "unique", 2, " case_sensitive attribute ", UniqueFilter},
    {kFilter, "upper", 0, "", OnText<Cased<LetterCase::kUpper>>},
    {kTest, "!=", 1, "", Compares<Operator::kNotEqual>},
    {kTest, "==", 1, "", Compares<Operator::kEqual>},
    {kTest, "boolean", 0, "", IsAnyOf<Kind::kBool>},
    {kTest, "defined", 0, "", IsDefined},
    {kTest, "eq", 1, "", Compares<Operator::kEqual>},
    {kTest, "equalto", 1, "", Compares<Operator::kEqual>},
    {kTest, "even", 0, "", HasParity<0>},
    {kTest, "false", 0, "", IsExactly<false>},
    {kTest, "float", 0, "", IsAnyOf<Kind::kFloat>},
    {kTest, "in", 1, "", Compares<Operator::kIn>},
    {kTest, "integer", 0, "", IsAnyOf<Kind::kInteger>},
    {kTest, "iterable", 0, "", kIsIterable},
    {kTest, "mapping", 0, "", IsAnyOf<Kind::kDict>},
    {kTest, "ne", 1, "", Compares<Operator::kNotEqual>},
    {kTest, "none", 0, "", IsAnyOf<Kind::kNone>},
    {kTest, "number", 0, "",
     IsAnyOf<Kind::kBool, Kind::kInteger, Kind::kFloat>},
    {kTest, "odd", 0, "", HasParity<1>},
    {kTest, "sequence", 0, "", kIsIterable},
    {kTest, "string", 0, "", IsAnyOf<Kind::kString>},
    {kTest, "true", 0, "", IsExactly<true>},
    {kTest, "undefined", 0, "", IsAnyOf<Kind::kUndefined>},
    {kMethod, "capitalize", 0, "", Cased<LetterCase::kCapitalized>},
    {kMethod, "endswith", 1, "", HasAffix<false>},
    {kMethod, "get", 2, "", Get},
    {kMethod, "items", 0, "", Items},
    {kMethod, "join", 1, "", JoinMethod},
    {kMethod, "keys", 0, "", Keys},
    {kMethod, "lower", 0, "", Cased<LetterCase::kLower>},
    {kMethod, "lstrip", 1, "", Stripped<StripLeft>},
    {kMethod, "replace", 3, "", Replace},
    {kMethod, "rstrip", 1, "", Stripped<StripRight>},
    {kMethod, "split", 2, " sep maxsplit ", Split},
    {kMethod, "startswith", 1, "", HasAffix<true>},
    {kMethod, "strip", 1, "", Stripped<Strip>},
    {kMethod, "title", 0, "", Cased<LetterCase::kTitle>},
    {kMethod, "upper", 0, "", Cased<LetterCase::kUpper>},
    {kMethod, "values", 0, "", Values},
    {kFunction, "raise_exception", 1, " message ", RaiseException},
    {kFunction, "range", 3, "", MakeRange},
    {kFunction, "strftime_now", 1, " format ", StrftimeNow},
};

}  // namespace

const Value& Call::Argument(size_t position, std::string_view name) const {
  static const Value kUndefined;
  if (position < positional_count()) return arguments[position];
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return kUndefined;
  return arguments[positional_count() + (found - names.begin())];
}

IntegerRange IntegerRange::Of(const Call& call) {
  constexpr uint64_t kMaxItems = 100'000;  // As in Jinja's sandbox.
  const bool only_stop = call.arguments.size() == 1;
  const int64_t stop = IntegerOr(call.Argument(only_stop ? 0 : 1), 0);
  const int64_t step = IntegerOr(call.Argument(2), 1);
  if (step == 0) Fail("a range's step cannot be zero");
  const int64_t start = only_stop ? 0 : IntegerOr(call.Argument(0), 0);
  if (step > 0 ? start >= stop : start <= stop) return {};
  const auto distance = [](int64_t a, int64_t b) {
    return static_cast<uint64_t>(std::max(a, b)) -
           static_cast<uint64_t>(std::min(a, b));
  };
  const uint64_t size = (distance(start, stop) - 1) / distance(0, step) + 1;
  if (size > kMaxItems) Fail("a range has more than {} items", kMaxItems);
  return {start, step, static_cast<int64_t>(size)};
}

const Builtin* FindBuiltin(Builtin::Kind kind, std::string_view name) {
  for (const Builtin& builtin : kBuiltins) {
    if (builtin.kind == kind && builtin.name == name) return &builtin;
  }
  return nullptr;
}

const Builtin& RequireBuiltin(Builtin::Kind kind, std::string_view name,
                              size_t count,
                              std::span<const std::string> names) {
  constexpr std::array kNouns = {"filter", "test", "method", "function"};
  const auto refuse = [&](std::string_view detail) {
    Unsupported(fmt::format("the {} '{}'{}", kNouns[static_cast<size_t>(kind)],
                            name, detail));
  };
  const Builtin* builtin = FindBuiltin(kind, name);
  if (builtin == nullptr) refuse("");
  if (static_cast<int>(count) > builtin->max_arguments) {
    refuse(" with so many arguments");
  }
  for (const std::string& keyword : names) {
    if (builtin->keywords.find(" " + keyword + " ") == kNowhere) {
      refuse(fmt::format(" with the argument '{}'", keyword));
    }
  }
  return *builtin;
}

}  // namespace lockstep::jinja
