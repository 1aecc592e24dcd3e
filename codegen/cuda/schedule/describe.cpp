#include "codegen/cuda/schedule/describe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "codegen/cuda/schedule/editing.hpp"
#include "ir/print.hpp"

namespace kiln::codegen::cuda {
namespace {

std::string_view name_of(Buffer::Fill fill) {
  switch (fill) {
    case Buffer::Fill::tma: return "TMA";
    case Buffer::Fill::vectors: return "cp.async";
    case Buffer::Fill::elements: return "single loads";
    case Buffer::Fill::registers:
    case Buffer::Fill::words: break;
  }
  return "registers";
}

std::string describe(const Buffer& buffer) {
  return fmt::format("{}: {} of {}[{}, {}] from {}{}{}, {} bytes", buffer.name,
                     buffer.depth == 1 ? "1 slot" : fmt::format("{} slots", buffer.depth),
                     kiln::name_of(buffer.dtype), buffer.shape.rows, buffer.shape.columns,
                     name_of(buffer.fill), buffer.sync == Buffer::Sync::warp ? " to TMA" : "",
                     buffer.is_shared_by_cluster ? " with multicast" : "", buffer.bytes());
}

std::string describe_method(const Dot& dot) {
  switch (dot.instruction->method) {
    case DotInstruction::Method::tf32: return " in TF32";
    case DotInstruction::Method::split: return " on bf16 parts";
    case DotInstruction::Method::whole: break;
  }
  return dot.is_promoted ? fmt::format(" in sums of {}", dot.instruction->most_terms) : "";
}

std::string describe_dot(const Grid& grid, const Op& op) {
  const Dot& dot = grid.dot_of(op);
  const Layout& layout = grid.layouts[dot.layout];
  const Shape shape = layout.orient(dot.shape);
  return fmt::format(
      "{} x {} x {} by {}{}{}, {} x {} warps{}", shape.rows, shape.columns, dot.depth,
      dot.instruction->name, describe_method(dot), layout.is_transposed ? ", transposed" : "",
      layout.warps_down(), layout.across,
      grid.storage(op.operands[0]) == Storage::packed ? ", left from registers" : "");
}

std::string annotate(const Grid& grid, const Op& op) {
  if (op.code == Opcode::role) return grid.roles[op.attributes.number].name;
  std::vector<std::string> words;
  if (is_dot(op) && !grid.dots.empty()) words.emplace_back(grid.dot_of(op).instruction->name);
  if (op.code == Opcode::combine) words.emplace_back(info(op.combiners[0]).name);
  if (op.is_atomic) words.push_back(fmt::format("atomic {}", info(op.combiner).name));
  if (op.code == Opcode::mma_wait || op.code == Opcode::wait_copies)
    words.push_back(fmt::format("leaves {}", op.attributes.number));
  if (op.attributes.flag && (op.code == Opcode::load_shared || op.code == Opcode::gather ||
                             op.code == Opcode::store_shared))
    words.emplace_back("transposed");
  if (op.attributes.flag && op.code == Opcode::copy) words.emplace_back("multicast");
  const Storage storage = op.results.empty() ? Storage::rematerialized : grid.storage(op.result());
  if (storage == Storage::packed) words.emplace_back("packed");
  if (op.attributes.layout >= 0) words.push_back(fmt::format("layout {}", op.attributes.layout));
  const int buffer =
      storage == Storage::shared ? grid.kernel.values[op.result()].home : op.attributes.buffer;
  if (buffer >= 0) words.push_back(fmt::format("buffer {}", buffer));
  return fmt::format("{}", fmt::join(words, ", "));
}

}  // namespace

std::string to_text(const Grid& grid) {
  std::string text;
  for (std::size_t i = 0; i < grid.layouts.size(); ++i)
    text += fmt::format("// layout {}: {}\n", i, grid.layouts[i].describe());
  for (std::size_t i = 0; i < grid.buffers.size(); ++i) {
    if (grid.buffers[i].depth == 0) continue;
    text += fmt::format("// buffer {} at {}, {}\n", i, grid.buffers[i].offset,
                        describe(grid.buffers[i]));
  }
  return text + ir::print_body(grid.kernel, [&](const Op& op) { return annotate(grid, op); });
}

GridReport report_on(const Grid& grid) {
  GridReport report{.location = grid.location,
                    .threads = grid.threads(),
                    .shared_bytes = grid.shared_bytes,
                    .remarks = grid.remarks};
  std::ranges::sort(report.remarks, {}, [](const Remark& remark) {
    return std::tie(remark.location.offset, remark.message);
  });
  std::vector<std::string_view> means;
  const auto note = [&](std::string_view name) {
    if (std::ranges::count(means, name) == 0) means.push_back(name);
  };
  for (const Buffer& buffer : grid.buffers) {
    if (buffer.depth == 0) continue;
    report.buffers.push_back(describe(buffer));
    if (buffer.fill == Buffer::Fill::registers || buffer.fill == Buffer::Fill::words) continue;
    if (buffer.shape.rows == 1 && grid.has_producer()) continue;
    report.stages = std::max(report.stages, buffer.depth);
    note(name_of(buffer.fill));
  }
  std::set<int> layouts;
  std::set<int> dots;
  walk(grid.kernel.body, [&](const Op& op) {
    const int layout = op.attributes.layout;
    if (layout >= 0 && layouts.insert(layout).second)
      report.layouts.push_back(grid.layouts[layout].describe());
    if (!is_dot(op) || !dots.insert(op.attributes.number).second) return;
    report.dots.push_back(fmt::format("line {}: {}", op.location.line, describe_dot(grid, op)));
    note(grid.dot_of(op).instruction->name);
  });
  for (const Role& role : grid.roles)
    report.roles.push_back(
        fmt::format("{}: {} warp{}{}", role.name, role.warps, role.warps == 1 ? "" : "s",
                    grid.blocks > 1 ? fmt::format(" in a cluster of {} blocks", grid.blocks) : ""));
  if (means.empty()) means.emplace_back("plain loads and stores");
  const std::string_view last = means.back();
  means.pop_back();
  report.back_end =
      fmt::format("{}{}{}", fmt::join(means, ", "), means.empty() ? "" : " and ", last);
  return report;
}

}  // namespace kiln::codegen::cuda
