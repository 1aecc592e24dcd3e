#pragma once

#include "ir/interpreter/interpreter.hpp"
#include "ir/kernel.hpp"
#include "src/runtime/engine.hpp"
#include "src/signature/call.hpp"

namespace kiln::runtime {

/// A call without lists, whose tensors are on the host, as an interpreter takes it.
ir::BoundMember bind_on_host(const ir::Kernel& kernel, const signature::Call& call);

/// Runs the call in the reference interpreter. Tensors on a GPU are copied to the host and back,
/// in the order of `stream`, with a warning.
void interpret(Engine& engine, const ir::Kernel& kernel, const signature::Call& call, void* stream);

}  // namespace kiln::runtime
