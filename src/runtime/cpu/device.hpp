// The CPU as a device. Its work has ended when a call returns, so it has no use for streams.
#pragma once

#include <memory>
#include <vector>

#include "src/runtime/device.hpp"
#include "src/runtime/finding.hpp"

namespace kiln::runtime::cpu {

std::unique_ptr<OpenDevice> open(const Options& options, int index);
/// With that target in place of the host's own.
std::unique_ptr<OpenDevice> open_as(const Options& options, codegen::Target target);

std::vector<Finding> diagnose(const Options& options);

}  // namespace kiln::runtime::cpu
