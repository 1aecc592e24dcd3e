#include "tools/cli/grids.hpp"

#include <fmt/format.h>

#include <string>

#include "kiln/detail/text.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

using codegen::GridReport;

std::vector<Row> rows_of_grid(const GridReport& grid) {
  std::vector<Row> rows{{"  back end", grid.back_end}};
  const auto add_list = [&](const char* title, const std::vector<std::string>& lines) {
    for (const std::string& line : lines)
      rows.push_back({&line == lines.data() ? title : "", line});
  };
  add_list("  layouts", grid.layouts);
  add_list("  dots", grid.dots);
  add_list("  buffers", grid.buffers);
  add_list("  roles", grid.roles);
  if (grid.stages > 0) rows.push_back({"  stages", std::to_string(grid.stages)});
  if (!grid.resources) {
    rows.push_back({"  tile memory", format_count(grid.shared_bytes, "byte", "bytes")});
    return rows;
  }
  const codegen::Resources& used = *grid.resources;
  rows.insert(rows.end(),
              {{"  threads", std::to_string(grid.threads)},
               {"  shared memory",
                format_count(grid.shared_bytes + used.static_shared_bytes, "byte", "bytes")},
               {"  registers", std::to_string(used.registers)},
               {"  spills", format_count(used.spill_bytes, "byte", "bytes")},
               {"  stack", format_count(used.stack_bytes, "byte", "bytes")},
               {"  occupancy",
                format_count(used.occupancy, "block", "blocks") + " on each multiprocessor"}});
  return rows;
}

void add_location_to_json(ir::Location where, Json& object) {
  const bool is_known = where.file != nullptr;
  object["file"] = is_known ? Json(where.file->name) : Json();
  object["line"] = is_known ? Json(where.line) : Json();
  object["column"] = is_known ? Json(where.column()) : Json();
}

}  // namespace

void print_grids(const std::vector<GridReport>& grids, std::string_view target) {
  for (const GridReport& grid : grids) {
    fmt::print("\ngrid {} at {}, for {}\n", detail::printable(grid.function),
               grid.location.to_string(), detail::printable(target));
    print_table(rows_of_grid(grid));
    for (const codegen::Remark& remark : grid.remarks) {
      fmt::print("\n{}",
                 printable_lines(to_text(remark, remark.is_warning ? "warning: " : "remark: ")));
    }
  }
}

void add_grids_to_json(const std::vector<GridReport>& grids, std::string_view entry,
                       std::string_view target, Json& report) {
  for (const char* list : {"grids", "remarks"}) {
    if (!report.contains(list)) report[list] = Json::array();
  }
  for (const GridReport& grid : grids) {
    const Json heading{{"id", entry}, {"target", target}, {"function", grid.function}};
    const auto figure = [&](int codegen::Resources::* member) {
      return grid.resources ? Json(*grid.resources.*member) : Json();
    };
    Json& described = report["grids"].emplace_back(heading);
    add_location_to_json(grid.location, described);
    described.update(
        {{"back_end", grid.back_end},
         {"layouts", grid.layouts},
         {"dots", grid.dots},
         {"buffers", grid.buffers},
         {"roles", grid.roles},
         {"stages", grid.stages},
         {"threads", grid.threads},
         {"shared_bytes", grid.shared_bytes},
         {"static_shared_bytes", figure(&codegen::Resources::static_shared_bytes)},
         {"registers", figure(&codegen::Resources::registers)},
         {"spill_bytes", figure(&codegen::Resources::spill_bytes)},
         {"stack_bytes", figure(&codegen::Resources::stack_bytes)},
         {"serialized_wgmma", grid.resources && !grid.resources->serialization.empty()},
         {"occupancy", figure(&codegen::Resources::occupancy)}});
    for (const codegen::Remark& remark : grid.remarks) {
      Json& said = report["remarks"].emplace_back(heading);
      add_location_to_json(remark.location, said);
      said.update(
          {{"message", remark.message}, {"note", remark.note}, {"is_warning", remark.is_warning}});
    }
  }
}

}  // namespace kiln::cli
