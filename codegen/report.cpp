#include "codegen/report.hpp"

#include <fmt/format.h>

namespace kiln::codegen {

void add_resources(GridReport& grid, const Resources& resources) {
  grid.resources = resources;
  if (resources.spill_bytes > 0) {
    grid.remarks.push_back(
        {grid.location,
         fmt::format("this grid spills {} bytes for each thread: its tiles do not fit in registers",
                     resources.spill_bytes),
         "use smaller tiles, keep fewer of them live at once, or spread them over more warps",
         resources.spills_heavily()});
  }
  if (!resources.serialization.empty()) {
    grid.remarks.push_back(
        {grid.location,
         "this grid's wgmma instructions are serialized, so they overlap no other work",
         fmt::format("smaller tiles often help; ptxas says: {}", resources.serialization)});
  }
}

std::string to_text(const Remark& remark, std::string_view severity) {
  return ir::diagnostic(remark.location, remark.message, remark.note, severity);
}

}  // namespace kiln::codegen
