// An allocator that does not know Kiln's stream, such as JAX's, reuses memory as soon as its last
// owner is gone. A launch returns before its kernel has run, so the owners must outlive the call.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

#include "src/runtime/device.hpp"

namespace kiln::python {

/// Keeps `owners` until the work that is now in `stream` has ended, and does not wait. If the
/// stream is being captured, they last as long as the graph.
void keep_until_done(std::span<const nanobind::object> owners, const runtime::OpenDevice& device,
                     void* stream);

}  // namespace kiln::python
