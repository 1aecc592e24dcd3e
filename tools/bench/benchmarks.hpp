// Each benchmark times Kiln beside a peer, in alternating order, and gives rows of one table.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/kiln.hpp"
#include "tools/cli/call.hpp"
#include "tools/cli/processor.hpp"

namespace kiln::bench {

struct Result {
  std::string name;
  std::string kiln;
  std::string peer;
  std::string outcome;
  std::string goal;
};

using Results = std::vector<Result>;

struct Setting {
  /// With an empty cache folder on the disk that holds the user's own.
  Options options;
  const cli::Processor& processor;
};

/// Lion and AdamW on GPT-2's tensors, beside a copy.
Results optimizer_steps(const Setting& setting);
/// The host's time for a call whose binary is loaded, beside a bare cuLaunchKernel.
Results warm_call(const Setting& setting);
/// A key that no cache has, beside NVRTC alone on a hand-written kernel. It needs no GPU.
Results new_key(const Setting& setting);
/// A new process that finds its key on disk, beside one that compiles it.
Results disk_hit(const Setting& setting);
/// A hit, `kiln cache ls` and `prune` in a folder of 100,000 entries, beside smaller ones.
Results cache_size(const Setting& setting);

/// The word after which this program is one of `disk_hit`'s new processes.
inline constexpr std::string_view first_call_mode = "first-call";
/// Times everything from making a Runtime to having Lion ready to launch, for `disk_hit` to read.
void time_first_call(const std::filesystem::path& cache_dir, std::string_view device);

/// The text of a .cu file of this folder.
std::string_view hand_written(std::string_view name);

}  // namespace kiln::bench
