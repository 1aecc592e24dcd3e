#include "codegen/cuda/schedule/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

namespace kiln::codegen::cuda {

ir::Shape Layout::padded(ir::Shape shape) const {
  return {round_up(shape.rows, row_period()),
          is_mma() ? warp_columns(shape) * across
                   : round_up(shape.columns, across * vector * std::max(run, 1))};
}

int Layout::row_slots(ir::Shape shape) const {
  return shape.rows == 1 ? 1 : ceil_div(shape.rows, row_period()) * (is_mma() ? 2 : 1);
}

int Layout::column_slots(ir::Shape shape) const {
  return shape.columns == 1 ? 1 : padded(shape).columns / across / (is_mma() ? 4 : 1);
}

int Layout::row(int thread, int slot) const {
  thread %= threads;
  if (!is_mma()) return slot * row_period() + thread / across;
  return slot / 2 * row_period() + slot % 2 * 8 + thread / 32 % warps_down() * 16 + thread % 32 / 4;
}

int Layout::column(int thread, int slot, ir::Shape shape) const {
  thread %= threads;
  if (run > 0) {
    const int warp = slot / vector / run * across / 32 + thread % across / 32;
    return ((warp * run + slot / vector % run) * 32 + thread % 32) * vector + slot % vector;
  }
  if (!is_mma()) return (slot / vector * across + thread % across) * vector + slot % vector;
  return thread / 32 / warps_down() * warp_columns(shape) + slot / 2 * 8 + thread % 4 * 2 +
         slot % 2;
}

Layout::Group Layout::group_for(ir::Opcode reduction) const {
  const bool along_row = is_row_reduction(reduction) != is_transposed;
  if (is_mma())
    return along_row ? Group{1, 4, warps_down(), across} : Group{4, 32, 1, warps_down()};
  const int lanes = std::min(across, 32);
  const int warps = across / lanes;
  return along_row ? Group{1, lanes, 1, warps} : Group{lanes, 32, warps, threads / 32 / warps};
}

std::string Layout::describe() const {
  if (is_mma())
    return fmt::format("mma{}, {} x {} warps", is_transposed ? " transposed" : "", warps_down(),
                       across);
  return fmt::format("blocked, {} x {} threads, vectors of {}{}", threads / across, across, vector,
                     run > 0 ? fmt::format(" in runs of {}", run) : "");
}

Layout blocked_layout(int threads, ir::Shape shape, int vector) {
  const auto power_of_two = [](int size) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(size)));
  };
  vector = std::min(vector, power_of_two(shape.columns));
  const int across = std::gcd(power_of_two(ceil_div(shape.columns, vector)), threads);
  return {Layout::Kind::blocked, threads, across, vector};
}

}  // namespace kiln::codegen::cuda
