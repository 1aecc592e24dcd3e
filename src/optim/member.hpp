// What one parameter has under a layout, which its dtype, its shape and its labels decide.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "src/optim/layout.hpp"

namespace kiln::optim {

struct Member {
  DType dtype = DType::f32;
  /// Of the whole parameter.
  std::vector<std::int64_t> shape;
  /// The elements that this process holds of it.
  std::int64_t local_size = 0;
  /// The host's `state_dtype`.
  std::optional<DType> state_dtype;
  /// For each of the layout's inputs of that kind.
  std::map<std::string, Label> labels;
};

struct MemberLayout {
  struct Array {
    DType dtype = DType::f32;
    /// Of a vector. Without one, it is shaped like the parameter.
    std::optional<std::int64_t> length;
  };

  /// Its tensors and vectors of state. A call leaves out the rest for this member.
  std::map<std::string, Array> state;
  /// Its values of the inputs `extent`, and the inputs `choice` that it gives.
  std::map<std::string, std::int64_t> extents;
  std::vector<std::string> choices;
  /// The length of each of the layout's `partials`, and of its part in each of Muon's iterations.
  std::map<std::string, std::int64_t> partials;
};

/// Throws ArgumentError if a rule cannot take this parameter.
MemberLayout lay_out_member(const Layout& layout, const Member& member);

}  // namespace kiln::optim
