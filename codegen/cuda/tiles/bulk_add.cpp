#include <vector>

#include "codegen/cuda/tiles/hopper.hpp"
#include "ir/tile_access.hpp"

namespace kiln::codegen::cuda::tiles {

void emit_bulk_add(const GridPlan& plan, const ir::Op& write, Fragments& fragments,
                   detail::CodeWriter& out) {
  const ir::TileAccess access(write);
  const ir::Shape shape = shape_of_access(plan.kernel, write);
  const std::span<const ir::Value> corner = access.corner();
  const int buffer = plan.buffers.at({&write, 0});
  Statements& code = fragments.code();
  code.mark(write.location);
  out.open();
  out.line("f32 added[{}];", plan.layout.slots(shape));
  fragments.fill("added", shape, access.value());
  out.line("await_bulk_adds();");
  out.line("store_for_bulk_add<{}, {}>({}, added, places);", shape.rows, shape.columns, buffer);

  out.open("UNROLL for (int r = 0; r < {}; r += 2)", plan.layout.row_slots(shape));
  out.line("const int band = r / 2 * {} + warp * 16;", plan.layout.row_period());
  // The first lane holds the band's first place.
  Place first{"places.row(r)", "places.column(0)", "r", "0"};
  const ir::Value row = corner[write.row_axis];
  const std::string first_row =
      plan.kernel.shape(row).is_tile()
          ? fmt::format("__shfl_sync(~0u, {}, 0)", fragments.at(row, first))
          : fmt::format("add({}, band)", code.text(row));
  out.line("const int first_row = {};", first_row);

  // TMA leaves out what lies past a tensor's end, but a box cannot start before its beginning.
  out.open("if ((first_row | {}) < 0)", code.text(corner.back()));
  out.open("_Pragma(\"unroll 1\") for (int i = thread % 32; i < {}; i += 32)", 16 * shape.columns);
  out.line("const int row = band + i / {0}, column = i % {0};", shape.columns);
  Place place{"row", "column"};
  const std::string offset = fragments.at(access.offset(), place);
  const std::string mask = fragments.at(access.mask(), place);
  out.line("add_atomically({}, {}, {}, shared_at<f32, {}>({}, row, column));",
           code.text(access.address()), offset, mask, shape.rows, buffer);
  out.close();
  out.reopen("else");
  const std::string is_inside = fragments.at(access.mask(), first);
  out.open("if (thread % 32 == 0 && {})", is_inside);
  for (int panel = 0; panel < shape.columns / 32; ++panel) {
    out.line("add_box<{}>({} + band * 128, arguments.{}, {});", corner.size(),
             buffer + panel * shape.rows * 128, map_name(plan, {&write, 16}),
             corner_text(write, panel * 32, [&](std::size_t axis) {
               return std::cmp_equal(axis, write.row_axis) ? "first_row" : code.text(corner[axis]);
             }));
  }
  out.line("commit_bulk_adds();");
  out.close();
  out.close();
  out.close();
  out.close();
}

}  // namespace kiln::codegen::cuda::tiles
