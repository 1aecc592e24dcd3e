#include "src/signature/layout.hpp"

#include <fmt/format.h>

#include "src/runtime/loaded_kernel.hpp"
#include "tests/signature/fixture.hpp"

namespace kiln::test::layout_test {
namespace {

/// Whether the layout of `x` is in the key of a grid whose `body` gives `tile`.
bool has_layout_class(std::string_view body) {
  const Kernel kernel = Runtime(Options{}).parse(fmt::format(R"(
    kernel k(x: f32[a, b, c], ids: i32[n], table: i32[n, n], y: out f32[16, 16]) {{
      grid p in 1 {{
        let rows, columns = row_index(16), column_index(16)
        {}
        y[rows, columns] = tile
      }}
    }})",
                                                             body));
  return signature::tensors_with_tile_columns(runtime::Access::of(kernel).ir()).at(0);
}

TEST_CASE("a tensor's layout is in the key however its tile's index is spelled") {
  const std::string body = GENERATE(
      "let tile = x[0, rows, columns]", "let tile = x[0, columns, transpose(columns)]",
      "let tile = x[columns, 0, transpose(columns)]", "let tile = x[0, 0, transpose(rows)]",
      "let tile = x[0, 0, transpose(rows * 16 + columns)]", "let tile = x[0, rows, ids[columns]]",
      "let tile = x[0, rows, transpose(ids[rows])]", "let tile = x[0, 0, table[rows, columns]]",
      "let tile = x[0, rows, column_max(table[rows, columns])]",
      "var at, tile = columns, f32(0)\n for j in 0..4 { tile += x[0, rows, at]; at += 16 }",
      "var at, tile = i32(0), f32(0)\n for j in 0..4 { tile += x[0, rows, at]; at = columns }",
      "var at = columns\n for j in 0..n { at = 0 }\n let tile = x[0, rows, at]",
      "var at = i32(0)\n if n > 4 { at = columns }\n let tile = x[0, rows, at]");
  INFO(body);
  CHECK(has_layout_class(body));
}

TEST_CASE("a tensor that is read by the scalar or by the column has one key for all layouts") {
  const std::string body =
      GENERATE("let tile = x[0, 0, p]", "let tile = x[0, 0, rows]", "let tile = x[0, 0, ids[rows]]",
               "let tile = x[0, 0, transpose(columns)]", "let tile = x[columns, 0, 0]",
               "let tile = x[0, 0, row_max(table[rows, columns])]");
  INFO(body);
  CHECK_FALSE(has_layout_class(body));
}

TEST_CASE("the class of a declared column goes by the stride between its rows") {
  const auto has_unit_stride = [](std::int64_t rows, std::int64_t stride) {
    ir::Specialization::Argument argument;
    signature::classify_layout({.axes = {{.dimension = 0}, {.size = 1}}},
                               Tensor(nullptr, DType::f32, {rows, 1}).with_strides({stride, 7}),
                               argument);
    return argument.has_unit_stride;
  };
  CHECK(has_unit_stride(5, 1));
  CHECK(has_unit_stride(1, 9));
  CHECK_FALSE(has_unit_stride(5, 2));
}

TEST_CASE("a tensor is aligned only if every extent fits an i32") {
  const auto is_aligned = [](std::int64_t rows, std::int64_t columns) {
    ir::Specialization::Argument argument;
    signature::classify_layout({.axes = {{}, {}}}, Tensor(nullptr, DType::u8, {rows, columns}),
                               argument);
    return argument.is_aligned;
  };
  constexpr std::int64_t limit = std::int64_t{1} << 31;
  CHECK(is_aligned(limit - 1, 16));
  CHECK(is_aligned(1, limit - 16));
  CHECK_FALSE(is_aligned(limit, 16));
  CHECK_FALSE(is_aligned(1, limit));
}

}  // namespace
}  // namespace kiln::test::layout_test
