// --output FILE saves what a kernel wrote in the form that --inputs reads, together with the rest
// of the inputs. --output NAME=FILE saves one parameter as a model file, together with whatever the
// model that it came from held besides.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/cli/call.hpp"
#include "tools/cli/placed_call.hpp"

namespace kiln::cli {

struct Output {
  std::filesystem::path path;
  bool is_model = false;
  std::vector<const Operand*> operands;
};

/// Refuses, before anything runs, an output that cannot be written or that would destroy an input.
std::vector<Output> plan_outputs(const Call& call, const std::vector<std::string>& requests);

/// Replaces no file until all of them are on the disk.
void write_outputs(const std::vector<Output>& outputs, const Call& call, const PlacedCall& results);

}  // namespace kiln::cli
