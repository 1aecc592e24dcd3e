// Lets XLA call any kernel, through its foreign function interface.
//
// A call's attributes say all that there is to know, so a compiled JAX function means the same in
// every process:
//
//   text      the kernel's text
//   sources   i64, two for each parameter: an XlaSource, and the length of its list or else -1
//   numbers   f64, the scalars that the host knows
//
// Parameters take operands, results and numbers in order. One that is both read and written takes
// a result, which the caller has aliased to an operand after all the others.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "kiln/kiln.hpp"

namespace kiln::python {

enum class XlaSource : std::uint8_t { absent, operand, result, number };

/// A capsule for jax.ffi.register_ffi_target. `runtime` is the same each time, and is never freed.
nanobind::capsule xla_handler(const Runtime& runtime, bool is_for_gpu);

}  // namespace kiln::python
