// From a nesting of rules to kernel text.
#pragma once

#include <string>
#include <vector>

#include "src/optim/layout.hpp"

namespace kiln::optim {

/// Muon on shards. A pass writes each member's part of its matrices to the tensor `name`. The host
/// joins the parts, runs `kernel` on them as `x`, and gives later passes the parts of the result.
struct Iteration {
  std::string name;
  int pass = 0;
  std::string kernel;
};

struct Composition {
  Layout layout;
  /// To be called in order, on lists. There is one, unless the usage is sharded. They take `p`,
  /// `g`, the layout's state and inputs, and what `Usage` names. Those that update `p` also take a
  /// loss scaler's `grad_scale` and `found_inf`.
  std::vector<std::string> kernels;
  std::vector<Iteration> iterations;
};

/// Throws ArgumentError if the rule cannot serve that usage. The result points into `rule`.
Composition compose(const Node& rule, const Usage& usage);

}  // namespace kiln::optim
