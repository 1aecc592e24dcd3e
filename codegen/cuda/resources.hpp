// What ptxas reports of a cubin, and how many blocks then fit a multiprocessor.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "codegen/report.hpp"
#include "codegen/target.hpp"

namespace kiln::codegen {

/// Reads the log of Nvrtc::compile, and gives each kernel's by its name, without their occupancy.
std::map<std::string, Resources> resources_in(std::string_view log);

/// The blocks of this size that a processor holds at once, as CUDA's occupancy calculator counts
/// them. `shared_bytes` is what the launch asks for.
int occupancy_of(const Resources& resources, int threads, int shared_bytes, const GpuFeatures& gpu);

}  // namespace kiln::codegen
