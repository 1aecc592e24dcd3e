#pragma once

#include "codegen/cuda/schedule/grid.hpp"

namespace kiln::codegen::cuda {

/// Producers hold no tiles, yet where a copy reads, and whether it runs, may depend on one. Each
/// such scalar gets a `share`. The loader works out a small reduction of addressable data itself,
/// and so stays ahead; any other comes from the consumers.
Grid share_scalars(Grid grid);

}  // namespace kiln::codegen::cuda
