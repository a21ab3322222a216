#include "data/jinja/interpreter.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"

namespace lockstep::jinja {
namespace {

using Kind = Node::Kind;

// Bounds the native stack, and with it a macro's recursion.
constexpr int kMaxDepth = 400;
constexpr int kNoMessage = -1;
constexpr int64_t kNotAMacro = -1;

int64_t TotalWeight(std::span<const Input> inputs) {
  int64_t weight = 0;
  for (const Input& input : inputs) weight += input.value.weight();
  return weight;
}

class Interpreter {
 public:
  Interpreter(const Program& program, std::span<const Input> inputs)
      : budget_(TotalWeight(inputs)),
        globals_(program.slots.size()),
        locals_(program.slots.size()),
        reads_(program.slots.size()) {
    for (const auto& [name, value] : inputs) {
      const auto slot = program.slots.find(name);
      if (slot != program.slots.end()) globals_[slot->second] = value;
      if (name != "messages") continue;
      budget_.AllowForPairsOf(value.items().size());
      for (const Value& message : value.items()) {
        message_numbers_[message.items().data()] = result_.turns.size();
        result_.turns.emplace_back();
      }
    }
  }

  Rendering Run(const Node& body) {
    Execute(body);
    return std::move(result_);
  }

  int line() const { return line_; }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  // A variable's innermost binding. Only the macro call that made it sees it.
  struct Local {
    Value value;
    int64_t call = -1;
  };

  // Its items are a list's, or else a range's, which are made as it goes.
  struct Loop {
    int64_t size() const {
      return list.is_defined() ? std::ssize(list.items()) : range.size;
    }
    Value operator[](int64_t i) const {
      return list.is_defined() ? list.items()[i] : range[i];
    }

    Value list;
    IntegerRange range;
    int64_t index = 0;
  };

  // Undoes, when it ends, the assignments made while it lived.
  class Scope {
   public:
    explicit Scope(Interpreter* owner)
        : owner_(owner), mark_(owner->shadowed_.size()) {
      ++owner_->open_scopes_;
    }
    Scope(const Scope&) = delete;
    ~Scope() {
      --owner_->open_scopes_;
      for (auto& log = owner_->shadowed_; log.size() > mark_; log.pop_back()) {
        owner_->locals_[log.back().first] = std::move(log.back().second);
      }
    }

   private:
    Interpreter* owner_;
    size_t mark_;
  };

  // Variables.

  Value Lookup(const Node& variable) {
    const int slot = variable.slots[0];
    ++reads_[slot];
    const Value& value =
        locals_[slot].call == call_ ? locals_[slot].value : globals_[slot];
    if (value.is_defined()) return value;
    const std::string_view name = variable.value.text();
    return FindBuiltin(Builtin::Kind::kFunction, name) != nullptr
               ? Value::Handle(Value::Kind::kFunction, kNotAMacro)
               : Value::Missing(name);
  }

  void Assign(int slot, Value value) {
    budget_.Spend(1);
    if (open_scopes_ == 0) {
      globals_[slot] = std::move(value);
    } else {
      shadowed_.emplace_back(
          slot, std::exchange(locals_[slot], {std::move(value), call_}));
    }
  }

  void Unpack(const std::vector<int>& slots, const Value& value) {
    if (slots.size() == 1) return Assign(slots[0], value);
    const Value list = Elements(value, budget_);
    if (list.items().size() != slots.size()) {
      Fail("cannot unpack {} values into {} names", list.items().size(),
           slots.size());
    }
    for (size_t i = 0; i < slots.size(); ++i) Assign(slots[i], list.items()[i]);
  }

  // Statements.

  void Enter(const Node& node) {
    line_ = node.line;
    budget_.Spend(1);
    if (++depth_ > kMaxDepth) {
      Fail("the template recurses too deeply. Look for a macro with no end");
    }
  }

  Flow Execute(const Node& node) {
    Enter(node);
    const Flow flow = Perform(node);
    --depth_;
    return flow;
  }

  Flow Perform(const Node& node) {
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::kBlock:
        for (const Node& statement : children) {
          const Flow flow = Execute(statement);
          if (flow != Flow::kNext) return flow;
        }
        break;
      case Kind::kIf:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (Evaluate(children[i]).Truth()) return Execute(children[i + 1]);
        }
        break;
      case Kind::kPrint:
        Print(children[0]);
        break;
      case Kind::kFor:
        For(node);
        break;
      case Kind::kSet:
        Set(node);
        break;
      case Kind::kSetField:
        SetField(node);
        break;
      case Kind::kMacro:
        Assign(node.slots[0],
               Value::Handle(Value::Kind::kFunction, std::ssize(macros_)));
        macros_.push_back(&node);
        break;
      case Kind::kGeneration:
        Generation(children[0]);
        break;
      default:
        return node.kind == Kind::kBreak ? Flow::kBreak : Flow::kContinue;
    }
    return Flow::kNext;
  }

  void Print(const Node& expression) {
    const Value value = Stringify(Evaluate(expression), budget_);
    budget_.Scan(value.text().size());
    budget_.CheckSize(out_->size() + value.text().size());
    *out_ += value.text();
    ++effects_;
  }

  void Set(const Node& node) {
    const Value value = Evaluate(node.children[0]);
    // A loop over indexes picks its message with `set`.
    if (!loops_.empty()) NoteMessage(value);
    Unpack(node.slots, value);
  }

  void SetField(const Node& node) {
    const Value target = Evaluate(node.children[0]);
    if (target.kind() != Value::Kind::kNamespace) {
      Fail("only the fields of a namespace() can be set");
    }
    Value value = Evaluate(node.children[1]);
    namespaces_[target.integer()][node.value.text()] = std::move(value);
    ++effects_;
  }

  void Generation(const Node& body) {
    ++effects_;
    const Scope scope(this);
    const int64_t begin = std::ssize(result_.text);
    const size_t earlier_blocks = result_.generated.size();
    Execute(body);
    result_.generated.resize(earlier_blocks);
    result_.generated.push_back({begin, std::ssize(result_.text)});
  }

  // Makes the current pass the turn of `value`, if that is a message and no
  // pass around it is a turn already. Messages are told apart by their storage,
  // which slicing and filtering keep, since two may well be equal.
  void NoteMessage(const Value& value) {
    if (message_ != kNoMessage || !value.is_dict() || out_ != &result_.text) {
      return;
    }
    const auto found = message_numbers_.find(value.items().data());
    if (found != message_numbers_.end()) message_ = found->second;
  }

  static bool IsRangeCall(const Node& node) {
    return node.kind == Kind::kBuiltin &&
           node.builtin->kind == Builtin::Kind::kFunction &&
           node.builtin->name == "range";
  }

  Loop LoopOf(const Node& node) {
    const Node& source = node.children[0];
    const Node& condition = node.children[1];
    const bool takes_all =
        condition.kind == Kind::kConstant && condition.value.Truth();
    if (takes_all && IsRangeCall(source))
      return {.range = IntegerRange::Of(
                  {Value(), EvaluateFrom(1, source), source.names, budget_})};
    const Value list = Elements(Evaluate(source), budget_);
    if (takes_all) return {list};
    std::vector<Value> kept;
    for (const Value& item : list.items()) {
      const Scope scope(this);
      Unpack(node.slots, item);
      if (Evaluate(condition).Truth()) kept.push_back(item);
    }
    return {Value::List(std::move(kept))};
  }

  // It rises with each effect, and each look at a loop's item or position.
  int64_t ActivityOf(const Node& loop) const {
    return effects_ + reads_[loop.slots[0]] + reads_[kLoopSlot];
  }

  void For(const Node& node) {
    const Loop loop = LoopOf(node);
    const Value handle = Value::Handle(Value::Kind::kLoop, std::ssize(loops_));
    loops_.push_back(loop);
    for (int64_t i = 0; i < loop.size(); ++i) {
      const Value item = loop[i];
      const int64_t activity = ActivityOf(node);
      const Scope scope(this);
      Assign(kLoopSlot, handle);
      Unpack(node.slots, item);
      const int outer_message = message_;
      const int64_t begin = std::ssize(result_.text);
      NoteMessage(item);
      const Flow flow = Execute(node.children[2]);
      if (message_ != outer_message && std::ssize(result_.text) > begin) {
        result_.turns[message_] = {begin, std::ssize(result_.text)};
      }
      message_ = outer_message;
      if (flow == Flow::kBreak) break;
      // Every later pass would do nothing too. Gemma 4's template ends its
      // searches so, with a flag in place of `break`.
      if (node.slots.size() == 1 && ActivityOf(node) == activity) break;
      ++loops_.back().index;
    }
    loops_.pop_back();
    if (loop.size() == 0) {
      const Scope scope(this);
      Execute(node.children[3]);
    }
  }

  // Expressions.

  Value Evaluate(const Node& node) {
    Enter(node);
    Value value = Compute(node);
    --depth_;
    return value;
  }

  std::vector<Value> EvaluateFrom(size_t first, const Node& node) {
    std::vector<Value> values;
    values.reserve(node.children.size() - first);
    for (size_t i = first; i < node.children.size(); ++i) {
      values.push_back(Evaluate(node.children[i]));
    }
    line_ = node.line;
    return values;
  }

  Value Compute(const Node& node) {
    switch (node.kind) {
      case Kind::kConstant:
        // A view spares threads from contending for the reference count.
        return node.value.is_string() ? Value::View(node.value.text())
                                      : node.value;
      case Kind::kVariable:
        return Lookup(node);
      case Kind::kList:
      case Kind::kTuple:
        return budget_.Admit(
            Value::List(EvaluateFrom(0, node), node.kind == Kind::kList
                                                   ? Value::Kind::kList
                                                   : Value::Kind::kTuple));
      case Kind::kDict:
        return MakeDict(node);
      case Kind::kNamespace:
        return MakeNamespace(node);
      case Kind::kFailure:
        Fail("{}", node.value.text());
      case Kind::kCapture:
        return Capture(node.children[0]);
      default:
        return Combine(node, Evaluate(node.children[0]));
    }
  }

  // The value of a node whose first child came to `first`.
  Value Combine(const Node& node, const Value& first) {
    switch (node.kind) {
      case Kind::kNot:
        return Value::Bool(!first.Truth());
      case Kind::kAnd:
        return first.Truth() ? Evaluate(node.children[1]) : first;
      case Kind::kOr:
        return first.Truth() ? first : Evaluate(node.children[1]);
      case Kind::kChoice:
        return Evaluate(node.children[first.Truth() ? 1 : 2]);
      case Kind::kOperator:
        return Apply(node.op, first, Evaluate(node.children[1]), budget_);
      case Kind::kAttribute:
        return Attribute(first, node.value.text());
      case Kind::kItem:
        return Subscript(first, node.children[1]);
      case Kind::kSlice: {
        const std::vector<Value> bounds = EvaluateFrom(1, node);
        return Slice(first, bounds[0], bounds[1], bounds[2], budget_);
      }
      case Kind::kBuiltin:
        return node.builtin->run(
            {first, EvaluateFrom(1, node), node.names, budget_});
      default:
        return CallMacro(node, first);
    }
  }

  Value MakeDict(const Node& node) {
    std::vector<Value> keys;
    std::vector<Value> values;
    for (size_t i = 0; i < node.children.size(); i += 2) {
      keys.push_back(Evaluate(node.children[i]));
      if (!keys.back().is_string() &&
          keys.back().kind() != Value::Kind::kInteger)
        Unsupported("a key that is neither a string nor an integer");
      budget_.Scan(keys.back().is_string() ? keys.back().text().size()
                                           : keys.size() * sizeof(Value));
      values.push_back(Evaluate(node.children[i + 1]));
    }
    return budget_.Admit(Value::Dict(std::move(keys), std::move(values)));
  }

  Value MakeNamespace(const Node& node) {
    const std::vector<Value> values = EvaluateFrom(0, node);
    // It lives until the rendering ends.
    budget_.Spend(8 * (values.size() + 1));
    auto& fields = namespaces_.emplace_back();
    for (size_t i = 0; i < values.size(); ++i) {
      fields[node.names[i]] = values[i];
    }
    return Value::Handle(Value::Kind::kNamespace, std::ssize(namespaces_) - 1);
  }

  Value Field(const Value& object, std::string_view name) {
    RequireDefined(object);
    budget_.Scan(name.size());
    if (object.kind() == Value::Kind::kLoop) return LoopField(object, name);
    if (object.kind() != Value::Kind::kNamespace) return object[name];
    const auto& fields = namespaces_[object.integer()];
    const auto found = fields.find(name);
    return found == fields.end() ? Value() : found->second;
  }

  // A dict's methods hide keys of the same name from `.`, but not from `[]`.
  static bool IsDictMethod(const Value& object, std::string_view name) {
    return object.is_dict() && (name == "items" || name == "keys" ||
                                name == "values" || name == "get");
  }

  Value Attribute(const Value& object, std::string_view name) {
    if (IsDictMethod(object, name)) {
      return Value::Handle(Value::Kind::kFunction, kNotAMacro);
    }
    Value value = Field(object, name);
    return value.is_defined() ? value : Value::Missing(name);
  }

  Value Subscript(const Value& object, const Node& index) {
    const Value key = Evaluate(index);
    if (!key.is_string()) return Item(object, key, budget_);
    Value value = Field(object, key.text());
    if (value.is_defined()) return value;
    // Only a literal key lives long enough for Missing to borrow.
    if (index.kind == Kind::kConstant || IsDictMethod(object, key.text())) {
      return Attribute(object, key.text());
    }
    return {};
  }

  Value LoopField(const Value& handle, std::string_view name) {
    ++reads_[kLoopSlot];  // A namespace may have held the handle.
    if (handle.integer() >= std::ssize(loops_)) {
      Unsupported("using `loop` after its loop");
    }
    const Loop& loop = loops_[handle.integer()];
    const int64_t left = loop.size() - 1 - loop.index;
    if (name == "first") return Value::Bool(loop.index == 0);
    if (name == "last") return Value::Bool(left == 0);
    if (name == "index0") return Value::Integer(loop.index);
    if (name == "index") return Value::Integer(loop.index + 1);
    if (name == "revindex0") return Value::Integer(left);
    if (name == "revindex") return Value::Integer(left + 1);
    if (name == "length") return Value::Integer(loop.size());
    if (name == "nextitem") return left > 0 ? loop[loop.index + 1] : Value();
    if (name == "previtem") {
      return loop.index > 0 ? loop[loop.index - 1] : Value();
    }
    Unsupported(fmt::format("loop.{}", name));
  }

  Value Capture(const Node& body) {
    const Scope scope(this);
    std::string text;
    std::string* outer = std::exchange(out_, &text);
    Execute(body);
    out_ = outer;
    return Value::String(std::move(text));
  }

  Value CallMacro(const Node& node, const Value& callee) {
    const std::string_view name = node.children[0].value.text();
    if (callee.kind() != Value::Kind::kFunction ||
        callee.integer() == kNotAMacro) {
      Unsupported(fmt::format("the function '{}'", name));
    }
    const Node& macro = *macros_[callee.integer()];
    const std::vector<Value> values = EvaluateFrom(1, node);
    const Call call = {callee, values, node.names, budget_};
    budget_.Spend(node.names.size() * macro.names.size());

    const Scope scope(this);
    const int64_t caller = std::exchange(call_, ++calls_made_);
    size_t used = 0;
    for (size_t i = 0; i < macro.names.size(); ++i) {
      const bool given =
          i < call.positional_count() ||
          std::count(node.names.begin(), node.names.end(), macro.names[i]) > 0;
      used += given ? 1 : 0;
      Assign(macro.slots[i + 1], given ? call.Argument(i, macro.names[i])
                                       : Evaluate(macro.children[i]));
    }
    if (used != values.size()) {
      FailAt(node.line, "the macro '{}' does not take these arguments", name);
    }
    Value text = Capture(macro.children.back());
    call_ = caller;
    return text;
  }

  Budget budget_;
  Rendering result_;
  std::string* out_ = &result_.text;
  int line_ = 1;
  int depth_ = 0;

  std::vector<Value> globals_;
  std::vector<Local> locals_;
  std::vector<std::pair<int, Local>> shadowed_;
  std::vector<int64_t> reads_;  // By slot.
  int64_t effects_ = 0;  // What outlasts a pass: printing, and setting fields.
  int open_scopes_ = 0;
  int64_t call_ = 0;
  int64_t calls_made_ = 0;

  // What handles index. Keeping these here means that values form no cycles.
  std::vector<Loop> loops_;
  std::vector<std::map<std::string_view, Value>> namespaces_;
  std::vector<const Node*> macros_;

  std::unordered_map<const Value*, int> message_numbers_;
  int message_ = kNoMessage;
};

}  // namespace

absl::StatusOr<Rendering> RunProgram(const Program& program,
                                     std::span<const Input> inputs) {
  constexpr size_t kMaxMessageBytes = 1000;
  Interpreter interpreter(program, inputs);
  try {
    return interpreter.Run(program.body);
  } catch (const Failure& failure) {
    return InvalidArgument(
        "{}:{}: {}.", program.name,
        failure.line > 0 ? failure.line : interpreter.line(),
        RepairUtf8(failure.message.substr(0, kMaxMessageBytes)));
  }
}

}  // namespace lockstep::jinja
