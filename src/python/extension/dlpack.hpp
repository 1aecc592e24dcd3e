// DLPack's description of a tensor, as Kiln's. What Kiln cannot take is a Refusal.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "kiln/tensor.hpp"

namespace kiln::python {

Tensor tensor_of(const DLTensor& exported);

/// Leaves the capsule unconsumed, so it keeps the memory for as long as it lives.
Tensor tensor_in(nanobind::handle capsule);

DLDevice to_dlpack(Device device);

}  // namespace kiln::python
