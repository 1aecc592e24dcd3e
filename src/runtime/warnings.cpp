#include "src/runtime/warnings.hpp"

#include <algorithm>

#include "src/kernels/library.hpp"
#include "src/runtime/deploy/kernel_text.hpp"
#include "src/runtime/grid_notes.hpp"

namespace kiln::runtime {

std::vector<std::string> warnings_in(const cache::Entry& entry, const Compilation& compilation) {
  const NotedGrids noted(entry.notes);
  std::ptrdiff_t all = 0, of_spills = 0;
  for (const codegen::GridReport& grid : noted.grids()) {
    all += std::ranges::count_if(grid.remarks, &codegen::Remark::is_warning);
    of_spills += grid.resources && grid.resources->spills_heavily() ? 1 : 0;
  }
  if (all == 0) return {};
  // The caller of a library kernel can mend its tensors' layout, but does not choose its tiles.
  const bool is_of_library =
      deploy::KernelText::of(compilation.kernel, kernels::module_text).files.empty();
  if (is_of_library && all == of_spills) return {};

  std::vector<std::string> warnings;
  for (const codegen::GridReport& grid :
       is_of_library ? compilation.generate().grids : compilation.explain(entry)) {
    for (const codegen::Remark& remark : grid.remarks) {
      if (remark.is_warning) warnings.push_back(to_text(remark, ""));
    }
  }
  return warnings;
}

}  // namespace kiln::runtime
