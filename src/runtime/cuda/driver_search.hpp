#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace kiln::runtime::cuda {

/// Where Windows offers its driver to WSL2.
inline constexpr const char* wsl_driver_folder = "/usr/lib/wsl/lib";

bool is_wsl();

/// Everywhere that the driver may be, best first. The one that the process already has leads,
/// because the host's pointers and streams mean nothing to another.
std::vector<std::filesystem::path> driver_candidates(const std::filesystem::path& wsl_folder);

/// How to get a working driver on this kind of machine.
std::string driver_install_advice();

}  // namespace kiln::runtime::cuda
