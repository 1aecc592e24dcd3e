// What binding a call needs to know of a parameter. An ir::Parameter spreads it over several cache
// lines, and a driver's launch evicts them all between one call and the next.
#pragma once

#include <cstdint>
#include <string_view>

#include "ir/kernel.hpp"

namespace kiln::signature {

struct Rule {
  std::string_view name;
  ir::DTypeSet dtypes;
  /// The `n` of a [*n] tensor, or -1.
  int erased_dimension = -1;
  /// The type variable, or -1 where the type is `dtype`.
  std::int8_t variable = -1;
  DType dtype = DType::boolean;
  ir::Parameter::Kind kind = ir::Parameter::Kind::tensor;
  bool is_written = false;
  bool has_default_choice = false;
  /// See tensors_with_tile_columns.
  bool has_tile_columns = false;
};

}  // namespace kiln::signature
