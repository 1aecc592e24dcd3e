// The instructions that can compute a dot.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "codegen/target.hpp"
#include "ir/opcode.hpp"

namespace kiln::codegen::cuda {

/// The bits of an f32 that TF32 keeps, and that tensor cores look at.
inline constexpr std::uint32_t tf32_bits = 0xffffe000;

/// A thread has two of every eight columns of an accumulator, but four of every 16 of an 8-bit left
/// factor. If it packs what it has, each column of the factor is this one of the accumulator.
constexpr int fragment_column(int column) {
  return column / 16 * 16 + column % 16 / 4 * 2 + column % 4 / 2 * 8 + column % 2;
}

struct DotInstruction {
  /// What it makes of a factor.
  enum class Method : std::uint8_t {
    whole,
    /// It ignores all but `tf32_bits`, and so serves only factors that have no others.
    tf32,
    /// Threads split each f32 into three bf16. They decide by the values that they read, so they
    /// must read no padding.
    split,
  };

  std::string_view name;
  /// What the target needs to have it.
  bool GpuFeatures::* feature = &GpuFeatures::has_tiles;
  ir::DTypeSet factors;
  Method method = Method::whole;
  /// The warps that issue it together, on adjacent bands of rows.
  int warps = 1;
  /// The least that it takes along the depth. Factors are padded with zeros to a multiple.
  int depth = 1;
  /// The most columns that a warp can take, and what a warp's share must be a multiple of.
  int most_columns = 1 << 16, share_step = 8;
  /// The right factor always comes from shared memory.
  bool takes_left_from_registers = false;
  /// Whether a factor may lie either way there. Otherwise its depth must go along the rows.
  bool transposes = true;
  /// Whether it runs on after it has been issued, and reads through the async proxy.
  bool is_async = false;
  /// If not 0, tensor cores may sum only so many terms. Ordinary additions join those sums.
  int most_terms = 0;
  /// The time for each element of the result, beside the others', and for each row or column of a
  /// factor where that counts.
  int cost = 0, line_cost = 0;

  [[nodiscard]] bool uses_tensor_cores() const { return depth > 1; }
};

/// Every instruction of tensor cores takes 32 bytes of the depth, in fragments that lie alike.
constexpr DotInstruction wgmma(DotInstruction row) {
  row.name = "wgmma";
  row.feature = &GpuFeatures::has_wgmma;
  row.warps = 4;
  row.most_columns = 256;
  row.is_async = true;
  return row;
}

constexpr DotInstruction mma_sync(DotInstruction row) {
  row.name = "mma.sync";
  return row;
}

// 8-bit floats are widened for any row that takes f16.
inline constexpr std::array dot_instructions{
    wgmma({.factors = ir::halves, .depth = 16, .takes_left_from_registers = true, .cost = 10}),
    // Its sum has about 14 bits.
    wgmma({.factors = ir::quarters,
           .depth = 32,
           .takes_left_from_registers = true,
           .transposes = false,
           .most_terms = 128,
           .cost = 5}),
    wgmma({.factors = ir::byte_integers,
           .depth = 32,
           .share_step = 16,
           .takes_left_from_registers = true,
           .transposes = false,
           .cost = 5}),
    wgmma({.factors = ir::single,
           .method = DotInstruction::Method::tf32,
           .depth = 8,
           .transposes = false,
           .cost = 20}),
    mma_sync({.factors = ir::halves,
              .depth = 16,
              .share_step = 16,
              .takes_left_from_registers = true,
              .cost = 16}),
    mma_sync({.factors = ir::byte_integers,
              .depth = 32,
              .share_step = 16,
              .takes_left_from_registers = true,
              .transposes = false,
              .cost = 8}),
    mma_sync({.factors = ir::single,
              .method = DotInstruction::Method::tf32,
              .depth = 8,
              .cost = 32,
              .line_cost = 48}),
    // Tensor cores truncate as they add, which f32's accuracy leaves no room for.
    mma_sync({.factors = ir::single,
              .method = DotInstruction::Method::split,
              .depth = 16,
              .most_terms = 16,
              .cost = 96,
              .line_cost = 144}),
    DotInstruction{
        .name = "fma", .factors = ir::halves | ir::single | ir::byte_integers, .cost = 400},
};

}  // namespace kiln::codegen::cuda
