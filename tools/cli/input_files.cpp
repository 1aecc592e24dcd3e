#include "tools/cli/input_files.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ir/scalar.hpp"
#include "tools/cli/errors.hpp"

namespace kiln::cli {
namespace {

Member stored_member(std::string name, const SharedReader& file, const safetensors::Entry& entry) {
  const auto dtype = safetensors::dtype_named(entry.dtype);
  if (!dtype) {
    throw Error(fmt::format("tensor {} of {} has dtype {}, which Kiln does not have",
                            quote(entry.name), quote(file->path().native()), quote(entry.dtype)));
  }
  return {std::move(name), {*dtype, entry.shape}, Stored{file, &entry}};
}

Value read_number(const Member& member) {
  const DType dtype = member.type.dtype;
  const auto& [file, entry] = std::get<Stored>(member.source);
  std::array<std::byte, sizeof(std::uint64_t)> bytes{};
  file->read(*entry, std::span(bytes).first(size_of(dtype)));
  const auto scalar = ir::Scalar::load(dtype, bytes.data());
  if (ir::is_float(dtype)) return scalar.to_double();
  if (dtype == DType::boolean) return scalar.bits != 0;
  if (ir::is_signed(dtype)) return static_cast<std::int64_t>(scalar.to_integer());
  return scalar.bits;
}

bool is_stored_list(const Operand& operand) {
  return operand.is_list && !operand.members.empty() &&
         std::holds_alternative<Stored>(operand.members.front().source);
}

void check_has_every_name(const Operand& operand, const Operand& other) {
  std::set<std::string_view> names;
  for (const Member& member : operand.members) names.insert(member.name);
  for (const Member& member : other.members) {
    if (names.contains(member.name)) continue;
    throw UsageError(fmt::format("argument '{}' has a tensor {}, but '{}' has none of that name",
                                 other.parameter.name, quote(member.name), operand.parameter.name));
  }
}

}  // namespace

std::vector<std::string> parameter_names(const Kernel& kernel) {
  std::vector<std::string> names;
  for (const auto& parameter : runtime::parameters_of(kernel)) names.push_back(parameter.name);
  return names;
}

std::string_view parameter_of(const safetensors::Entry& entry) {
  return std::string_view(entry.name).substr(0, entry.name.find('.'));
}

SharedReader open_inputs(const std::filesystem::path& path, const Kernel& kernel) {
  auto file = std::make_shared<const safetensors::Reader>(path);
  const std::vector<std::string> names = parameter_names(kernel);
  for (const safetensors::Entry& entry : file->entries()) {
    if (std::ranges::find(names, parameter_of(entry)) != names.end()) continue;
    throw UsageError(fmt::format(
        "tensor {} of {} is not named after a parameter of {} ({}); to pass a whole model as one "
        "list, write NAME=FILE in place of --inputs FILE",
        quote(entry.name), quote(path.native()), kernel.name(), fmt::join(names, ", ")));
  }
  return file;
}

std::optional<Operand> operand_from_inputs(const SharedReader& inputs,
                                           const runtime::ParameterInfo& parameter) {
  Operand operand{.parameter = parameter};
  bool has_single = false;
  for (const safetensors::Entry& entry : inputs->entries()) {
    if (parameter_of(entry) != parameter.name) continue;
    const bool is_member = entry.name != parameter.name;
    (is_member ? operand.is_list : has_single) = true;
    operand.members.push_back(stored_member(
        is_member ? entry.name.substr(parameter.name.size() + 1) : "", inputs, entry));
  }
  if (has_single && operand.is_list) {
    throw UsageError(fmt::format("{} holds both a tensor '{}' and a list '{}.*'",
                                 quote(inputs->path().native()), parameter.name, parameter.name));
  }
  if (operand.members.empty()) return std::nullopt;
  // The format has no other way to hold a number, so these do not ask for a scalar on the device.
  const auto is_0d = [](const Member& member) { return member.type.shape.empty(); };
  if (!parameter.is_tensor && std::ranges::all_of(operand.members, is_0d)) {
    for (const Member& member : operand.members) operand.numbers.push_back(read_number(member));
  }
  return operand;
}

ModelFiles::ModelFiles(std::vector<std::string> excluded) : patterns_(std::move(excluded)) {}

Operand ModelFiles::open(const std::filesystem::path& path,
                         const runtime::ParameterInfo& parameter) {
  Operand operand{.parameter = parameter,
                  .is_list = true,
                  .model = std::make_shared<const safetensors::Reader>(path)};
  for (const safetensors::Entry& entry : operand.model->entries()) {
    if (excludes(entry.name)) continue;
    operand.members.push_back(stored_member(entry.name, operand.model, entry));
  }
  if (operand.members.empty()) {
    throw UsageError(
        fmt::format("{} leaves no tensor for argument '{}'", quote(path.native()), parameter.name));
  }
  // A parameter that takes no list can still have a file to itself.
  operand.is_list = parameter.takes_list || operand.members.size() > 1;
  return operand;
}

bool ModelFiles::excludes(const std::string& name) {
  bool any = false;
  for (const std::string& pattern : patterns_) {
    if (fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
    matched_.insert(pattern);
    any = true;
  }
  return any;
}

void ModelFiles::check_every_pattern_matched() const {
  for (const std::string& pattern : patterns_) {
    if (matched_.contains(pattern)) continue;
    throw UsageError(fmt::format(
        "--exclude {} matches no tensor of a model file; a pattern must match a whole name",
        quote(pattern)));
  }
}

void check_stored_lists_pair_up(const std::vector<Operand>& operands) {
  const auto first = std::ranges::find_if(operands, is_stored_list);
  for (const Operand& operand : operands) {
    if (!is_stored_list(operand)) continue;
    check_has_every_name(operand, *first);
    check_has_every_name(*first, operand);
  }
}

}  // namespace kiln::cli
