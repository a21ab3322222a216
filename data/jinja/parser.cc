#include "data/jinja/parser.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/text_decoder.h"
#include "base/units.h"
#include "data/jinja/lexer.h"

namespace lockstep::jinja {
namespace {

using Kind = Node::Kind;
using TokenKind = Token::Kind;

constexpr int kMaxNesting = 64;
// A chain such as a + b + c deepens the tree without nesting in the source.
constexpr int kMaxHeight = 200;

// Binary operators, from the loosest binding to the tightest.
enum Level { kComparison, kSum, kConcatenation, kProduct, kOperand };
struct Spelling {
  Level level;
  std::string_view text;
  Operator op;
};
constexpr Spelling kSpellings[] = {
    {kComparison, "==", Operator::kEqual},
    {kComparison, "!=", Operator::kNotEqual},
    {kComparison, "<", Operator::kLess},
    {kComparison, "<=", Operator::kLessOrEqual},
    {kComparison, ">", Operator::kGreater},
    {kComparison, ">=", Operator::kGreaterOrEqual},
    {kComparison, "in", Operator::kIn},
    {kSum, "+", Operator::kAdd},
    {kSum, "-", Operator::kSubtract},
    {kConcatenation, "~", Operator::kConcatenate},
    {kProduct, "*", Operator::kMultiply},
    {kProduct, "/", Operator::kDivide},
    {kProduct, "//", Operator::kFloorDivide},
    {kProduct, "%", Operator::kModulo},
};

class Parser {
 public:
  Parser(std::vector<Token> tokens, Program* program)
      : tokens_(std::move(tokens)), program_(program) {
    program_->slots["loop"] = kLoopSlot;
  }

  void Run() { program_->body = Block({}); }

 private:
  // Counts one level of recursion while it lives.
  class Nesting {
   public:
    explicit Nesting(Parser* parser) : parser_(parser) {
      if (++parser_->nesting_ > kMaxNesting) {
        FailAt(parser_->Peek().line,
               "the template nests more than {} levels deep", kMaxNesting);
      }
    }
    Nesting(const Nesting&) = delete;
    ~Nesting() { --parser_->nesting_; }

   private:
    Parser* parser_;
  };

  // What the statement being parsed is inside of.
  struct Place {
    bool can_break = false;
    bool captured = false;  // Its output becomes a string.
    bool scoped = false;
  };

  // Tokens.

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }

  bool Sees(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return token.text == word &&
           (token.kind == TokenKind::kName || token.kind == TokenKind::kSymbol);
  }

  bool Accept(std::string_view word) {
    if (!Sees(word)) return false;
    ++at_;
    return true;
  }

  [[noreturn]] void Expected(std::string_view what) const {
    FailAt(Peek().line, "expected {}, but found '{}'", what, Peek().text);
  }

  void Expect(std::string_view word) {
    if (!Accept(word)) Expected(fmt::format("'{}'", word));
  }

  const std::string& Take(TokenKind kind, std::string_view what) {
    if (Peek().kind != kind) Expected(what);
    return tokens_[at_++].text;
  }

  const std::string& Name() { return Take(TokenKind::kName, "a name"); }
  void CloseTag() { Take(TokenKind::kClose, "the end of the tag"); }

  // Moves to the next item between brackets, or past `closer` if it has none.
  bool HasItem(std::string_view closer, bool first) {
    if (!first && !Sees(closer)) Expect(",");
    return !Accept(closer);
  }

  // Nodes.

  static void Adopt(Node& parent, Node child) {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kMaxHeight) {
      FailAt(child.line, "an expression chains more than {} operations",
             kMaxHeight);
    }
    parent.children.push_back(std::move(child));
  }

  template <typename... Children>
  Node Make(Kind kind, Children... children) const {
    Node node = {.kind = kind, .line = tokens_[at_ == 0 ? 0 : at_ - 1].line};
    (Adopt(node, std::move(children)), ...);
    return node;
  }

  Node Constant(Value value) const {
    Node node = Make(Kind::kConstant);
    node.value = std::move(value);
    return node;
  }

  Node FailWhenRun(std::string message) const {
    Node node = Make(Kind::kFailure);
    node.value = Value::String(std::move(message));
    return node;
  }

  Node Operation(Operator op, Node left, Node right) const {
    Node node = Make(Kind::kOperator, std::move(left), std::move(right));
    node.op = op;
    return node;
  }

  int Slot(const std::string& name) {
    return program_->slots.emplace(name, program_->slots.size()).first->second;
  }

  Node Variable(const std::string& name) {
    Node node = Make(Kind::kVariable);
    node.value = Value::String(name);
    node.slots = {Slot(name)};
    return node;
  }

  // Statements.

  // Stops at the first tag that starts with one of `enders`, before that word.
  Node Block(std::initializer_list<std::string_view> enders) {
    const Nesting nesting(this);
    Node block = Make(Kind::kBlock);
    while (Peek().kind != TokenKind::kEnd) {
      const Token& token = tokens_[at_++];
      if (token.kind == TokenKind::kText) {
        Adopt(block, Make(Kind::kPrint, Constant(Value::String(token.text))));
      } else if (token.kind == TokenKind::kOpenPrint) {
        Adopt(block, Make(Kind::kPrint, ExpressionOrTuple()));
        CloseTag();
      } else if (std::any_of(enders.begin(), enders.end(),
                             [&](auto ender) { return Sees(ender); })) {
        return block;
      } else {
        Adopt(block, Statement());
        CloseTag();
      }
    }
    if (enders.size() > 0) {
      FailAt(block.line, "a block is never closed. Add {{% {} %}}",
             *enders.begin());
    }
    return block;
  }

  // The block after the current tag.
  Node Body(Place place, std::initializer_list<std::string_view> enders) {
    CloseTag();
    place.captured |= place_.captured;
    place.scoped |= place_.scoped;
    const Place outer = std::exchange(place_, place);
    Node body = Block(enders);
    place_ = outer;
    return body;
  }

  Node Statement() {
    const int line = Peek().line;
    const std::string& word = Name();
    if (word == "if") return If();
    if (word == "for") return For();
    if (word == "set") return Set();
    if (word == "macro") return Macro();
    if (word == "filter") return FilterBlock();
    if (word == "generation") return Generation();
    if (word == "break" || word == "continue") {
      if (!place_.can_break) FailAt(line, "'{}' is outside a loop", word);
      return Make(word == "break" ? Kind::kBreak : Kind::kContinue);
    }
    if (word.starts_with("end") || word == "else" || word == "elif") {
      FailAt(line, "'{}' does not match an open block", word);
    }
    Unsupported(fmt::format("the statement '{}'", word), line);
  }

  Node If() {
    Node node = Make(Kind::kIf);
    do {
      Adopt(node, Or());
      Adopt(node, Body(place_, {"endif", "elif", "else"}));
    } while (Accept("elif"));
    if (Accept("else")) {
      Adopt(node, Constant(Value::Bool(true)));
      Adopt(node, Body(place_, {"endif"}));
    }
    Expect("endif");
    return node;
  }

  std::vector<int> Targets() {
    const bool bracketed = Accept("(");
    std::vector<int> slots = {Slot(Name())};
    while (Accept(",")) slots.push_back(Slot(Name()));
    if (bracketed) Expect(")");
    return slots;
  }

  Node For() {
    Node node = Make(Kind::kFor);
    node.slots = Targets();
    Expect("in");
    Adopt(node, Or());
    Adopt(node, Accept("if") ? Expression() : Constant(Value::Bool(true)));
    if (Sees("recursive")) Unsupported("a recursive loop", node.line);
    Adopt(node, Body({.can_break = true, .scoped = true}, {"endfor", "else"}));
    Adopt(node, Accept("else") ? Body({.scoped = true}, {"endfor"})
                               : Make(Kind::kBlock));
    Expect("endfor");
    return node;
  }

  Node Set() {
    Node node = Make(Sees(".", 1) ? Kind::kSetField : Kind::kSet);
    if (node.kind == Kind::kSetField) {
      Adopt(node, Variable(Name()));
      Expect(".");
      node.value = Value::String(Name());
    } else {
      node.slots = Targets();
    }
    if (Accept("=")) {
      Adopt(node, ExpressionOrTuple());
    } else {
      Adopt(node, Make(Kind::kCapture,
                       Body({.captured = true, .scoped = true}, {"endset"})));
      Expect("endset");
    }
    return node;
  }

  // The filters come before the block that they apply to.
  Node FilterBlock() {
    const size_t filters = at_;
    while (Peek().kind != TokenKind::kClose && Peek().kind != TokenKind::kEnd)
      ++at_;
    Node text = Make(Kind::kCapture,
                     Body({.captured = true, .scoped = true}, {"endfilter"}));
    Expect("endfilter");
    const size_t end = std::exchange(at_, filters);
    text = FiltersAndTests(
        BuiltinCall(Builtin::Kind::kFilter, Name(), std::move(text)));
    CloseTag();
    at_ = end;
    return Make(Kind::kPrint, std::move(text));
  }

  Node Macro() {
    Node node = Make(Kind::kMacro);
    if (place_.scoped) Unsupported("a macro inside a loop or macro", node.line);
    node.slots = {Slot(Name())};
    Expect("(");
    while (HasItem(")", node.names.empty())) {
      node.names.push_back(Name());
      node.slots.push_back(Slot(node.names.back()));
      Adopt(node, Accept("=") ? Expression() : Constant({}));
    }
    Adopt(node, Body({.captured = true, .scoped = true}, {"endmacro"}));
    Expect("endmacro");
    return node;
  }

  Node Generation() {
    if (place_.captured) {
      Unsupported("'generation' inside a macro or a set block", Peek().line);
    }
    program_->has_generation = true;
    Node node =
        Make(Kind::kGeneration, Body({.scoped = true}, {"endgeneration"}));
    Expect("endgeneration");
    return node;
  }

  // Expressions.

  Node ExpressionOrTuple() {
    Node first = Expression();
    if (!Sees(",")) return first;
    Node tuple = Make(Kind::kTuple, std::move(first));
    while (Accept(",") && !Sees(")") && Peek().kind != TokenKind::kClose) {
      Adopt(tuple, Expression());
    }
    return tuple;
  }

  Node Expression() {
    const Nesting nesting(this);
    Node node = Or();
    while (Accept("if")) {
      Node condition = Or();
      node = Make(Kind::kChoice, std::move(condition), std::move(node),
                  Accept("else") ? Expression() : Constant({}));
    }
    return node;
  }

  Node Or() {
    Node node = And();
    while (Accept("or")) node = Make(Kind::kOr, std::move(node), And());
    return node;
  }

  Node And() {
    Node node = Not();
    while (Accept("and")) node = Make(Kind::kAnd, std::move(node), Not());
    return node;
  }

  Node Not() {
    if (!Accept("not")) return Binary(kComparison);
    const Nesting nesting(this);
    return Make(Kind::kNot, Not());
  }

  std::optional<Operator> AcceptOperator(int level) {
    if (Sees("**")) Unsupported("the operator **", Peek().line);
    if (level == kComparison && Sees("not") && Sees("in", 1)) {
      at_ += 2;
      return Operator::kNotIn;
    }
    for (const Spelling& spelling : kSpellings) {
      if (spelling.level == level && Accept(spelling.text)) return spelling.op;
    }
    return std::nullopt;
  }

  Node Binary(int level) {
    if (level == kOperand) return FiltersAndTests(Signed());
    Node node = Binary(level + 1);
    for (int count = 0; const auto op = AcceptOperator(level); ++count) {
      if (level == kComparison && count > 0) {
        Unsupported("a chain of comparisons", node.line);
      }
      node = Operation(*op, std::move(node), Binary(level + 1));
    }
    return node;
  }

  Node Signed() {
    const bool negative = Accept("-");
    if (!negative && !Accept("+")) return Suffixes(Primary());
    const Nesting nesting(this);
    return Operation(negative ? Operator::kSubtract : Operator::kAdd,
                     Constant(Value::Integer(0)), Signed());
  }

  Node Number() {
    const std::string& text = Take(TokenKind::kNumber, "a number");
    const char* end = text.data() + text.size();
    int64_t integer = 0;
    double real = 0;
    const bool whole = text.find_first_of(".eE") == std::string::npos;
    const auto read = whole ? std::from_chars(text.data(), end, integer)
                            : std::from_chars(text.data(), end, real);
    if (read.ec != std::errc()) FailAt(Peek().line, "{} is too large", text);
    return Constant(whole ? Value::Integer(integer) : Value::Float(real));
  }

  Node Primary() {
    if (Peek().kind == TokenKind::kNumber) return Number();
    if (Peek().kind == TokenKind::kString) {
      std::string text;
      while (Peek().kind == TokenKind::kString) text += tokens_[at_++].text;
      return Constant(Value::String(std::move(text)));
    }
    if (Accept("(")) {
      Node node = Sees(")") ? Make(Kind::kTuple) : ExpressionOrTuple();
      Expect(")");
      return node;
    }
    if (Accept("[")) {
      Node list = Make(Kind::kList);
      while (HasItem("]", list.children.empty())) Adopt(list, Expression());
      return list;
    }
    if (Accept("{")) {
      Node dict = Make(Kind::kDict);
      while (HasItem("}", dict.children.empty())) {
        Adopt(dict, Expression());
        Expect(":");
        Adopt(dict, Expression());
      }
      return dict;
    }
    const std::string& name = Take(TokenKind::kName, "an expression");
    if (name == "true" || name == "True") return Constant(Value::Bool(true));
    if (name == "false" || name == "False") return Constant(Value::Bool(false));
    if (name == "none" || name == "None") return Constant(Value::None());
    return Sees("(") ? FunctionCall(name) : Variable(name);
  }

  void Arguments(Node& call) {
    if (!Accept("(")) return;
    for (bool first = true; HasItem(")", first); first = false) {
      if (Accept("*") || Accept("**")) {
        Expression();
        Adopt(call, FailWhenRun(UnsupportedMessage("unpacking arguments")));
        if (!call.names.empty()) call.names.emplace_back();
        continue;
      }
      if (Sees("=", 1)) {
        call.names.push_back(Name());
        Expect("=");
      } else if (!call.names.empty()) {
        Expected("a named argument");
      }
      Adopt(call, Expression());
    }
  }

  Node BuiltinCall(Builtin::Kind kind, const std::string& name, Node subject) {
    Node call = Make(Kind::kBuiltin, std::move(subject));
    if (kind == Builtin::Kind::kTest && SeesBareArgument()) {
      const Nesting nesting(this);
      Adopt(call, Suffixes(Primary()));
    } else {
      Arguments(call);
    }
    try {
      call.builtin =
          &RequireBuiltin(kind, name, call.children.size() - 1, call.names);
    } catch (const Failure& failure) {
      return FailWhenRun(failure.message);
    }
    return call;
  }

  // As in `role is equalto 'user'`.
  bool SeesBareArgument() const {
    if (Peek().kind == TokenKind::kName) {
      return !Sees("else") && !Sees("or") && !Sees("and") && !Sees("if");
    }
    return Peek().kind == TokenKind::kString ||
           Peek().kind == TokenKind::kNumber || Sees("[") || Sees("{");
  }

  Node FunctionCall(const std::string& name) {
    if (FindBuiltin(Builtin::Kind::kFunction, name) != nullptr) {
      return BuiltinCall(Builtin::Kind::kFunction, name, Constant({}));
    }
    Node call = name == "namespace" ? Make(Kind::kNamespace)
                                    : Make(Kind::kCall, Variable(name));
    Arguments(call);
    if (name == "namespace" && call.names.size() != call.children.size()) {
      Unsupported("an unnamed argument of namespace()", call.line);
    }
    return call;
  }

  Node Suffixes(Node node) {
    while (true) {
      if (Accept("[")) {
        node = Subscript(std::move(node));
      } else if (Sees("(")) {
        Arguments(node);
        node = FailWhenRun(
            UnsupportedMessage("calling the result of an expression"));
      } else if (!Accept(".")) {
        return node;
      } else if (Peek().kind == TokenKind::kNumber) {
        node = Make(Kind::kItem, std::move(node), Number());
      } else if (const std::string& name = Name(); Sees("(")) {
        node = BuiltinCall(Builtin::Kind::kMethod, name, std::move(node));
      } else {
        node = Make(Kind::kAttribute, std::move(node));
        node.value = Value::String(name);
      }
    }
  }

  Node Subscript(Node object) {
    const auto bound = [&] {
      return Sees(":") || Sees("]") ? Constant(Value::None()) : Expression();
    };
    Node node = Make(Kind::kItem, std::move(object),
                     Sees(":") ? bound() : Expression());
    if (Accept(":")) {
      node.kind = Kind::kSlice;
      Adopt(node, bound());
      Adopt(node, Accept(":") ? bound() : Constant(Value::None()));
    }
    Expect("]");
    return node;
  }

  Node FiltersAndTests(Node node) {
    while (true) {
      if (Accept("|")) {
        node = BuiltinCall(Builtin::Kind::kFilter, Name(), std::move(node));
      } else if (Accept("is")) {
        const bool negated = Accept("not");
        node = BuiltinCall(Builtin::Kind::kTest, Name(), std::move(node));
        if (negated) node = Make(Kind::kNot, std::move(node));
      } else {
        return node;
      }
    }
  }

  std::vector<Token> tokens_;
  Program* program_;
  size_t at_ = 0;
  int nesting_ = 0;
  Place place_;
};

}  // namespace

absl::StatusOr<Program> ParseProgram(std::string_view source,
                                     std::string_view name) {
  if (std::ssize(source) > kMaxTemplateBytes) {
    return InvalidArgument(
        "{} is over the limit of {} for a chat template. Check that it is the "
        "file you meant.",
        name, FormatBytes(kMaxTemplateBytes));
  }
  ASSIGN_OR_RETURN(const std::string text, NormalizeText(source, name));
  Program program = {.name = std::string(name)};
  try {
    Parser(Tokenize(text), &program).Run();
  } catch (const Failure& failure) {
    return InvalidArgument("{}:{}: {}.", name, failure.line, failure.message);
  }
  return program;
}

}  // namespace lockstep::jinja
