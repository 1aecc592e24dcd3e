// An NVIDIA GPU as a device.
#pragma once

#include <memory>
#include <vector>

#include "src/runtime/device.hpp"
#include "src/runtime/finding.hpp"

namespace kiln::runtime::cuda {

std::unique_ptr<OpenDevice> open(const Options& options, int index);

std::vector<Finding> diagnose(const Options& options);

}  // namespace kiln::runtime::cuda
