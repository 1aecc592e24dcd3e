#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>

#include "kiln/tensor.hpp"

namespace kiln::python {

/// GPU memory for one call, from a framework's allocator. That allocator reuses memory in the
/// order of its current stream, and keeps it for a graph that is being captured.
class Workspace {
 public:
  Workspace(const DLPackExchangeAPI& exchange, Device device)
      : exchange_(exchange), device_(device) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  /// Needs no GIL. Call it once at most.
  void* allocate(std::size_t bytes);

 private:
  const DLPackExchangeAPI& exchange_;
  Device device_;
  DLManagedTensorVersioned* memory_ = nullptr;
};

}  // namespace kiln::python
