#include "tests/ir/fixture.hpp"

namespace kiln::test::placement_test {
namespace {

void check_statements(const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    check_mistake(mistake, "kernel k(x: inout i64[n], y: i64[n], flag: bool) {", "}");
  }
}

void check_list_statements(const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    check_mistake(mistake, "kernel k(x: inout i64[*n], shared: inout i64[8]) {", "}");
  }
}

TEST_CASE("what the host works out cannot depend on the device") {
  const std::string note = "the host works it out before anything is launched";
  check_statements({
      {"scratch `s`: f32[y[0]]", "the size of scratch cannot depend on a tensor's contents", note},
      {"`each` i in y[0] {}", "the size of a stage cannot depend on a tensor's contents", note},
  });
}

TEST_CASE("requirements, scratch and stages stand only where a launch plan can hold them") {
  const std::string stage =
      "a stage can stand only at the top level, or in an 'if' or a 'for' on constants";
  const std::string note = "move the condition or the loop inside the stage";
  const std::string late = "'require' must come before anything is stored to an argument";
  const std::string why =
      "a call that fails has written nothing, so check in an earlier stage or statement";
  check_statements({
      {"if flag { scratch `s`: f32[n] }", "'scratch' must stand at the top level of the kernel"},
      {"x[0] = 1 require `flag`, \"\"", late, why},
      {"each i in n { x[i] = 1 } require `flag`, \"\"", late, why},
      {"each i in n { require `y[i] > 0`, \"\" x[i] = 1 }", late, why},
      {"for j in 0..n { require `y[j] > 0`, \"\" x[j] = 1 }", late, why},
      {"grid i in n { require `y[i] > 0`, \"\" }", "'require' cannot stand in a 'grid'",
       "check the values in an 'each' before it"},
      {"atomic_add(`x[0]`, 1)", "'atomic_add' needs a stage, and a tensor with declared axes",
       "nothing else adds to this element at the same time, so use '+='"},
      {"if flag { `each` i in n {} }", stage, note},
      {"for j in 0..n { `each` i in n {} }", stage, note},
  });
}

TEST_CASE("a block reduction stands where a whole block arrives") {
  check_statements({
      {"each i in n { x[i] = `block_sum(i)` }", "'block_sum' needs an 'each' with blocks",
       "write it as: each i in n by 256"},
      {"each i in n by 8 { if i > 2 { x[i] = `block_max(i)` } }",
       "'block_max' stands where only some elements arrive",
       "move it out of the 'if' or 'for', and leave elements out with 'select'"},
  });
}

TEST_CASE("a race that the text shows is refused") {
  check_statements({
      {"each i in n { `x[0]` = y[i] }", "'x' would get a value from many elements in one place",
       "combine them with a reduction"},
      {"each i in n { `x[i]` = x[i + 1] }",
       "'x' is read and written at different indices in one stage",
       "use a second stage; or, if the index is the same, name it once with 'let'"},
      {"each i, b in n by 8 { let old = x[b] if i == 0 { `x[b]` = old + 1 } }",
       "'x' is read by many elements, and written where only some arrive",
       "move the store out of the 'if' or 'for', and choose its value with 'select'"},
      {"each i, b in n by 8 { x[b] = 1 let new = `x[b]` }",
       "'x' is read here after it may have been written",
       "others read it at the same time; read it first, and keep the new value in a variable"},
  });
}

TEST_CASE("a tensor of any shape is reached only at the element in hand") {
  const std::string message = "'x' has any shape, so it is reached only as x[i] in 'each i in n'";
  const std::string note =
      "to choose the index, use a 'grid', or declare its axes, as in f32[size]";
  check_list_statements({
      {"`x[0]` = 1", message, note},
      {"each i in n { `x[i + 1]` = 1 }", message, note},
      {"each i in n - 1 { `x[i]` = 1 }", message, note},
  });
}

TEST_CASE("the members of a list cannot race for a tensor that they share") {
  const std::string note = "declare it with 'each', so that every member has its own";
  check_list_statements({
      {"`shared[0]` = n", "a list's members share 'shared', but would write different things to it",
       note},
      {"each i in 8 { `shared[i]` = 1 }", "'shared' would be written by every member of a list",
       note},
      {"grid i in 8 { `shared[i]` = 1 }", "'shared' would be written by every member of a list",
       note},
      {"each i in n { reduce each total = sum(i) } `shared[0]` = total",
       "a list's members share 'shared', but would write different things to it", note},
      {"for j in 0..2 { shared[0] = `shared[0]` + 1 }",
       "'shared' is read here after it may have been written",
       "others read it at the same time; read it first, and keep the new value in a variable"},
  });
}

}  // namespace
}  // namespace kiln::test::placement_test
