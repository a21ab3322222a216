#include "data/records/stored_values.h"

#include "data/jinja/value_printer.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

std::string CellAsJsonText(const std::string& cell) {
  return PrintJson(UnwrapCell(Value::String(cell))).value_or("");
}

// The cells are as pandas 3.1 and `datasets` 5.2 wrote them.
TEST(StoredValuesTest, ReadsWhatPythonAndNumPyPrint) {
  EXPECT_EQ(CellAsJsonText(R"([{'a': 'it\'s "x" \x01 é \\ \n', "b's": None}
 {'c': array([{'d': (1, -2.5e-07)}],
       dtype=object)}     ])"),
            R"([{"a": "it's \"x\" \u0001 é \\ \n", "b's": null}, )"
            R"({"c": [{"d": [1, -2.5e-07]}]}])");
  EXPECT_EQ(CellAsJsonText("[array([  1, 300]), array([1. , 2.5]), "
                           "array([ True, False]), array([], dtype=object)]"),
            "[[1, 300], [1.0, 2.5], [true, false], []]");
  EXPECT_EQ(CellAsJsonText(R"(['a' '' np.int64(3) nan np.True_ '\U0001f600'])"),
            R"(["a", "", 3, null, true, "😀"])");
}

TEST(StoredValuesTest, LeavesOtherTextAsItIs) {
  for (const std::string text :
       {"[1 2 ... 9]", "[citation needed]", "['open", "['a'] and more", "[1]]",
        "[['a']", R"(['\x1'])", R"(['\ud83d'])", "[open('f')]", "{'a', 'b'}"})
    EXPECT_EQ(UnwrapCell(Value::String(text)).text(), text);
}

TEST(StoredValuesTest, AnAnswerThatIsOtherJsonIsNoMessage) {
  for (const std::string text :
       {R"({"from": "Paris", "to": "Rome"})", R"([{"role": "cook"}])",
        R"({"role": "cook", "content": "soup"})", "[1, 2]", "[]"})
    EXPECT_EQ(ValueOf(TurnsOrText(Value::String(text), "a")).text(), text);
}

TEST(StoredValuesTest, MessagesThatAreCutShortAreRefused) {
  for (const char* text :
       {"[{'role': 'user', 'content': 'a", R"([{"from": "gpt", "val)"})
    EXPECT_TRUE(FailsWith(TurnsOrText(Value::String(text), "chosen"),
                          {"\"chosen\"", "cut short"}));
}

}  // namespace
}  // namespace lockstep
