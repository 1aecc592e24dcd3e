#pragma once

#include <filesystem>
#include <vector>

namespace kiln::codegen {

/// Everywhere that NVRTC may be, best first: in the process, on ld.so's path, in toolkits, in pip
/// wheels and in conda. Versions too new for the driver come last, to be named in the error.
std::vector<std::filesystem::path> nvrtc_candidates(int driver_version);

}  // namespace kiln::codegen
