// Lets the host stop a stage that runs long. Every loop whose length the call decides counts its
// work, and now and then asks the stage function's `should_stop`.
#pragma once

#include <cstdint>

#include "codegen/cpu/function.hpp"
#include "ir/kernel.hpp"

namespace kiln::codegen::cpu {

/// For the end of an iteration that has run `body` on `elements` elements. `suspend` runs before
/// the host is asked, and then the function either returns or runs `resume`.
void poll(Function& f, const ir::Kernel& kernel, const ir::Block& body, std::int64_t elements,
          const std::function<void()>& suspend = {}, const std::function<void()>& resume = {});

}  // namespace kiln::codegen::cpu
