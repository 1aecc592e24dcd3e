// The two ways in which a safetensors file gives arguments. A file of --inputs names its tensors
// after parameters: "p", or "p.NAME" in a list. A model file is one parameter's whole list.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "tools/cli/call.hpp"

namespace kiln::cli {

std::vector<std::string> parameter_names(const Kernel& kernel);

/// "p" for the tensors "p" and "p.wte.weight".
std::string_view parameter_of(const safetensors::Entry& entry);

/// Refuses a file with a tensor that no parameter would take, which is most likely a misspelling.
SharedReader open_inputs(const std::filesystem::path& path, const Kernel& kernel);

std::optional<Operand> operand_from_inputs(const SharedReader& inputs,
                                           const runtime::ParameterInfo& parameter);

class ModelFiles {
 public:
  /// Tensors whose names match one of these shell patterns stay out of every list.
  explicit ModelFiles(std::vector<std::string> excluded);

  Operand open(const std::filesystem::path& path, const runtime::ParameterInfo& parameter);

  /// A mistyped pattern would let the kernel change tensors that the user meant to protect.
  void check_every_pattern_matched() const;

 private:
  bool excludes(const std::string& name);

  std::vector<std::string> patterns_;
  std::set<std::string> matched_;
};

/// A kernel pairs lists by position, so those that come from files must have the same names.
void check_stored_lists_pair_up(const std::vector<Operand>& operands);

}  // namespace kiln::cli
