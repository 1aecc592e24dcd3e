// The instructions that can compute a dot.
#pragma once

#include <array>
#include <string_view>

#include "codegen/target.hpp"
#include "ir/scalar.hpp"

namespace kiln::codegen::cuda {

struct DotInstruction {
  std::string_view name;
  /// What the target needs to have it.
  bool GpuFeatures::* feature;
  ir::DTypeSet factors;
  /// The warps that issue it together, on adjacent bands of rows.
  int warps;
  /// The least that it takes along the depth. Factors are padded with zeros to a multiple.
  int depth;
  /// The most columns that a warp can take, and what a warp's share must be a multiple of.
  int most_columns, share_step;
  /// The right factor always comes from shared memory. Either may be transposed there.
  bool takes_left_from_registers;
  /// Whether it runs on after it has been issued, and reads through the async proxy.
  bool is_async;
  /// The time for each element of the result, beside the others'.
  int cost;

  [[nodiscard]] bool uses_tensor_cores() const { return depth > 1; }
};

inline constexpr std::array dot_instructions{
    DotInstruction{"wgmma", &GpuFeatures::has_wgmma, ir::halves, 4, 16, 256, 8, true, true, 10},
    DotInstruction{"mma.sync", &GpuFeatures::has_tiles, ir::halves, 1, 16, 1 << 16, 16, true, false,
                   16},
    // Tensor cores would round f32 to fewer bits.
    DotInstruction{"fma", &GpuFeatures::has_tiles, ir::floats, 1, 1, 1 << 16, 8, false, false, 400},
};

}  // namespace kiln::codegen::cuda
