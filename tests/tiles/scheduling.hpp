// Schedules a kernel's text for a GPU, with no compiler, and sums up what the passes made of it.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cuda/schedule/describe.hpp"
#include "codegen/cuda/schedule/schedule.hpp"
#include "codegen/target.hpp"
#include "ir/parse.hpp"
#include "ir/passes/pipeline.hpp"
#include "src/kernels/library.hpp"
#include "src/signature/layout.hpp"

namespace kiln::test {

/// The last grid of a kernel, in a call whose tensors are all aligned.
class Scheduled {
 public:
  using Grid = codegen::cuda::Grid;

  /// With `pass`, the grid as that one leaves it.
  explicit Scheduled(const std::string& text, int sm = 90, std::string_view pass = {})
      : program_(lowered(text, sm)) {
    const auto observe = [&](std::string_view name, const Grid& grid) {
      if (name == pass) grid_ = grid;
    };
    Grid last = codegen::cuda::schedule(program_, program_.stages.back(), observe);
    if (pass.empty()) grid_ = std::move(last);
  }
  Scheduled(const Scheduled&) = delete;
  Scheduled& operator=(const Scheduled&) = delete;

  [[nodiscard]] const Grid& grid() const { return grid_; }
  [[nodiscard]] std::string text() const { return to_text(grid_); }
  [[nodiscard]] codegen::GridReport report() const { return report_on(grid_); }

  [[nodiscard]] std::string remarks() const {
    std::string all;
    for (const codegen::Remark& remark : grid_.remarks)
      all += fmt::format("{}: {}\n", remark.location.line, remark.message);
    return all;
  }

  /// The operations on tiles with these names, in order, inside the loops, branches and roles that
  /// hold any. One on shared memory is followed by its buffer's name: "for { wait:a dot }".
  [[nodiscard]] std::string outline(const std::string& names) const {
    std::vector<std::string> wanted;
    std::istringstream words(names);
    for (std::string word; words >> word;) wanted.push_back(word);
    return outline(grid_.kernel.body, wanted);
  }

 private:
  static ir::Program lowered(const std::string& text, int sm) {
    const ir::Kernel kernel = ir::parse_text({"test.kiln", text}, kernels::module_text).at(0);
    ir::Specialization call{.sm = sm,
                            .shared_bytes = codegen::features_of(sm).shared_bytes_per_block,
                            .has_wgmma = codegen::features_of(sm).has_wgmma};
    const std::vector<bool> is_classed = signature::tensors_with_tile_columns(kernel);
    for (std::size_t i = 0; i < kernel.declared_parameters(); ++i) {
      call.arguments.push_back(
          {.is_present = true, .has_unit_stride = is_classed[i], .is_aligned = is_classed[i]});
    }
    return ir::lower(kernel, call);
  }

  [[nodiscard]] std::string word_for(const ir::Op& op) const {
    std::string word(info(op.code).name);
    if (op.code == ir::Opcode::mma_wait || op.code == ir::Opcode::wait_copies)
      return fmt::format("{}:{}", word, op.attributes.number);
    if (op.code == ir::Opcode::combine)
      return fmt::format("{}:{}", word, info(combiner_of(op.combiners[0])).name);
    if (op.code == ir::Opcode::read || op.code == ir::Opcode::write)
      return fmt::format("{}:{}", word, grid_.kernel.parameters[op.parameter].name);
    if (codegen::cuda::is_dot(op) || op.operands.empty() ||
        grid_.storage(op.operands.back()) != ir::Storage::shared) {
      return word;
    }
    return fmt::format("{}:{}", word, grid_.buffer_of(op.operands.back()).name);
  }

  [[nodiscard]] std::string outline(const ir::Block& block,
                                    const std::vector<std::string>& wanted) const {
    std::vector<std::string> words;
    for (const ir::Op& op : block.ops) {
      const bool is_on_scalars = (is_arithmetic(op.code) || op.code == ir::Opcode::read) &&
                                 !grid_.kernel.shape(op.result()).is_tile();
      if (!is_on_scalars && std::ranges::count(wanted, info(op.code).name) > 0)
        words.push_back(word_for(op));
      for (const ir::Block& inner : op.blocks) {
        const std::string inside = outline(inner, wanted);
        if (inside.empty()) continue;
        std::string head(&inner == op.blocks.data() ? info(op.code).spelling : "else");
        if (op.code == ir::Opcode::role) head = grid_.roles[op.attributes.number].name;
        const bool is_whole = op.code == ir::Opcode::grid || op.code == ir::Opcode::programs;
        words.push_back(is_whole ? inside : fmt::format("{} {{ {} }}", head, inside));
      }
    }
    return fmt::format("{}", fmt::join(words, " "));
  }

  ir::Program program_;
  Grid grid_;
};

}  // namespace kiln::test
