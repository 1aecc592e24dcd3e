// Grids' reports among the notes of an entry, where any build of Kiln can read them.
//
// The note "grid" has a function's name, and starts its report. The notes "grid.FIELD" that follow
// are the fields of GridReport and Resources, with one note for each item of a list. "grid.remark"
// or "grid.warning" starts a remark, and "grid.note" and "grid.at" belong to the latest one; before
// any, "grid.at" is the grid's own. A location is "FILE:LINE:OFFSET:LENGTH:TEXT", where TEXT is the
// source line that OFFSET counts from. A reader skips fields that it does not know.
#pragma once

#include <list>
#include <string_view>
#include <vector>

#include "cache/key.hpp"
#include "codegen/report.hpp"

namespace kiln::runtime {

void add_grid_notes(const codegen::GridReport& grid, std::vector<cache::Field>& notes);

bool is_grid_note(const cache::Field& note);

/// The reports in an entry's notes. Their locations live as long as this does.
class NotedGrids {
 public:
  explicit NotedGrids(const std::vector<cache::Field>& notes);
  NotedGrids(const NotedGrids&) = delete;
  NotedGrids& operator=(const NotedGrids&) = delete;

  [[nodiscard]] const std::vector<codegen::GridReport>& grids() const { return grids_; }

 private:
  void read(std::string_view field, const std::string& value, codegen::GridReport& grid);
  ir::Location read_location(std::string_view text);

  std::vector<codegen::GridReport> grids_;
  std::list<ir::SourceFile> excerpts_;
};

}  // namespace kiln::runtime
