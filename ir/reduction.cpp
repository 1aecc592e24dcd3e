#include "ir/reduction.hpp"

#include <array>

namespace kiln::ir {

std::uint64_t join_in_pairs(Evaluator combine, std::span<std::uint64_t> values) {
  for (std::size_t count = values.size() / 2; count > 0; count /= 2) {
    for (std::size_t i = 0; i < count; ++i)
      values[i] = combine(values[2 * i], values[2 * i + 1], 0);
  }
  return values[0];
}

std::uint64_t join_chunks(Opcode combiner, DType dtype, const std::uint64_t* results,
                          std::int64_t count, std::int64_t stride) {
  const Evaluator combine = evaluator(combiner, dtype, dtype);
  std::array<std::uint64_t, reduction_width> accumulators{};
  accumulators.fill(identity_of(combiner, dtype).bits);
  for (std::int64_t k = 0; k < count; ++k) {
    std::uint64_t& accumulator = accumulators[k % reduction_width];
    accumulator = combine(accumulator, Scalar::load(dtype, results + k * stride).bits, 0);
  }
  return join_in_pairs(combine, accumulators);
}

}  // namespace kiln::ir
