// The data of tensors that a command line describes but no file holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kiln/dtype.hpp"

namespace kiln::cli {

/// Uniform values from `low` up to `high`, which integers never reach. Equal ends give a constant.
struct Fill {
  double low = 0;
  double high = 0;
};

Fill default_fill(DType dtype);

/// Whether the dtype has every value that the fill would give.
bool fits(Fill fill, DType dtype);

/// The same seed gives the same bytes on every machine.
void generate(Fill fill, DType dtype, std::uint64_t seed, std::span<std::byte> into);

/// A seed that has nothing in common with that of another `salt`.
std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t salt);

}  // namespace kiln::cli
