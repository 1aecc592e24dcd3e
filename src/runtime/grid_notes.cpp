#include "src/runtime/grid_notes.hpp"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "codegen/source_line.hpp"
#include "src/signature/spelling.hpp"

namespace kiln::runtime {
namespace {

using codegen::GridReport;
using codegen::Resources;

constexpr std::string_view grid_heading = "grid", grid_prefix = "grid.";

template <typename Member>
using Named = std::pair<std::string_view, Member>;

constexpr auto grid_lists = std::to_array<Named<std::vector<std::string> GridReport::*>>({
    {"layout", &GridReport::layouts},
    {"dot", &GridReport::dots},
    {"buffer", &GridReport::buffers},
    {"role", &GridReport::roles},
});

constexpr auto grid_figures = std::to_array<Named<int GridReport::*>>({
    {"stages", &GridReport::stages},
    {"threads", &GridReport::threads},
    {"shared_bytes", &GridReport::shared_bytes},
});

constexpr auto resource_figures = std::to_array<Named<int Resources::*>>({
    {"registers", &Resources::registers},
    {"spill_bytes", &Resources::spill_bytes},
    {"stack_bytes", &Resources::stack_bytes},
    {"static_shared_bytes", &Resources::static_shared_bytes},
    {"occupancy", &Resources::occupancy},
});

std::string location_note(ir::Location where) {
  const std::string_view text = where.file->text;
  const std::size_t start = text.substr(0, where.offset).find_last_of("\r\n") + 1;
  return fmt::format("{}:{}:{}:{}:{}", codegen::file_label(where), where.line, where.offset - start,
                     where.length,
                     text.substr(start, text.find_first_of("\r\n", where.offset) - start));
}

}  // namespace

void add_grid_notes(const GridReport& grid, std::vector<cache::Field>& notes) {
  const auto add = [&](std::string_view field, const std::string& value) {
    if (!value.empty()) notes.push_back({fmt::format("{}{}", grid_prefix, field), value});
  };
  const auto add_location = [&](ir::Location where) {
    if (where.file != nullptr) add("at", location_note(where));
  };
  notes.push_back({std::string(grid_heading), grid.function});
  add_location(grid.location);
  add("back_end", grid.back_end);
  for (const auto& [field, list] : grid_lists) {
    for (const std::string& line : grid.*list) add(field, line);
  }
  for (const auto& [field, figure] : grid_figures) add(field, std::to_string(grid.*figure));
  if (grid.resources) {
    for (const auto& [field, figure] : resource_figures)
      add(field, std::to_string(*grid.resources.*figure));
    add("serialization", grid.resources->serialization);
  }
  for (const codegen::Remark& remark : grid.remarks) {
    add(remark.is_warning ? "warning" : "remark", remark.message);
    add_location(remark.location);
    add("note", remark.note);
  }
}

bool is_grid_note(const cache::Field& note) {
  return note.name == grid_heading || note.name.starts_with(grid_prefix);
}

NotedGrids::NotedGrids(const std::vector<cache::Field>& notes) {
  for (const auto& [name, value] : notes) {
    if (name == grid_heading) grids_.push_back({.function = value});
    if (name.starts_with(grid_prefix) && !grids_.empty())
      read(std::string_view(name).substr(grid_prefix.size()), value, grids_.back());
  }
}

void NotedGrids::read(std::string_view field, const std::string& value, GridReport& grid) {
  const int number = signature::read_number<int>(value).value_or(0);
  const auto resources = [&]() -> Resources& {
    if (!grid.resources) grid.resources = Resources();
    return *grid.resources;
  };
  for (const auto& [name, list] : grid_lists) {
    if (field == name) (grid.*list).push_back(value);
  }
  for (const auto& [name, figure] : grid_figures) {
    if (field == name) grid.*figure = number;
  }
  for (const auto& [name, figure] : resource_figures) {
    if (field == name) resources().*figure = number;
  }
  if (field == "back_end") grid.back_end = value;
  if (field == "serialization") resources().serialization = value;
  if (field == "remark" || field == "warning")
    grid.remarks.push_back({.message = value, .is_warning = field == "warning"});
  if (field == "note" && !grid.remarks.empty()) grid.remarks.back().note = value;
  if (field == "at")
    (grid.remarks.empty() ? grid.location : grid.remarks.back().location) = read_location(value);
}

ir::Location NotedGrids::read_location(std::string_view text) {
  const std::string_view name = signature::take_until(text, ":");
  std::array<std::uint32_t, 3> numbers{};
  for (std::uint32_t& number : numbers)
    number = signature::read_number<std::uint32_t>(signature::take_until(text, ":")).value_or(0);
  const auto [line, offset, length] = numbers;
  if (offset > text.size()) return {};
  excerpts_.push_back({std::string(name), std::string(text)});
  return {&excerpts_.back(), offset, length, line};
}

}  // namespace kiln::runtime
