// The syntax tree of a Jinja template, and its parser.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/value.h"

namespace lockstep::jinja {

struct Node {
  // Each comment lists the node's children.
  enum class Kind : uint8_t {
    kConstant,    // None: `value`.
    kVariable,    // None: `slots[0]`, named `value`.
    kList,        // The items.
    kTuple,       // The items.
    kDict,        // Keys and values in turn.
    kAttribute,   // The object, of which `value` is read.
    kItem,        // Object, key.
    kSlice,       // Object, start, stop, step.
    kNot,         // The operand.
    kAnd,         // Left, right.
    kOr,          // Left, right.
    kOperator,    // Left and right of `op`.
    kChoice,      // Condition, then, otherwise.
    kBuiltin,     // The subject of `builtin`, then its arguments.
    kFailure,     // None: `value` says what is not supported, if it is run.
    kCall,        // A variable that holds a macro, then its arguments.
    kNamespace,   // The first values of `names`.
    kCapture,     // A block, whose output is the value.
    kBlock,       // Statements.
    kPrint,       // The expression.
    kIf,          // Conditions and blocks in turn.
    kFor,         // Items for `slots`, condition, body, block if none.
    kSet,         // The expression for `slots`.
    kSetField,    // A namespace, and the expression for its field `value`.
    kMacro,       // Defaults of `names`, whose slots follow its own; body.
    kGeneration,  // A block.
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kConstant;
  Operator op = Operator::kAdd;
  int line = 0;
  int height = 1;
  Value value;
  const Builtin* builtin = nullptr;
  std::vector<int> slots;
  std::vector<std::string> names;  // In a call, those of the last arguments.
  std::vector<Node> children;
};

struct Program {
  std::string name;  // For errors.
  Node body;
  std::map<std::string, int, std::less<>> slots;  // By variable name.
  bool has_generation = false;
};

inline constexpr int kLoopSlot = 0;  // That of the variable `loop`.
inline constexpr int64_t kMaxTemplateBytes = 256 << 10;

// Refuses what is malformed, too deep or not supported, naming the line. An
// unknown filter, test or method is refused only when it is run.
absl::StatusOr<Program> ParseProgram(std::string_view source,
                                     std::string_view name);

}  // namespace lockstep::jinja
