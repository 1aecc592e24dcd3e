#include "tools/cli/output_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <set>
#include <system_error>

#include "kiln/detail/path.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/input_files.hpp"
#include "tools/cli/syntax.hpp"

namespace kiln::cli {
namespace {

bool is_result(const Operand& operand) {
  return operand.parameter.is_written && !operand.members.empty();
}

bool saves(const Output& output, const Operand& operand) {
  return std::ranges::find(output.operands, &operand) != output.operands.end();
}

/// The input file whose other tensors and metadata the output keeps.
const safetensors::Reader* base_of(const Output& output, const Call& call) {
  return (output.is_model ? output.operands.front()->model : call.inputs).get();
}

Output parse_output(const Call& call, const std::string& request) {
  const auto named = syntax::split_assignment(request);
  if (!named) return {.path = writable_destination(detail::expand_path(request))};
  const Operand* operand = call.find(named->name);
  if (operand == nullptr || !is_result(*operand)) {
    throw UsageError(fmt::format("--output {}: this call of {} writes no tensor '{}'",
                                 quote(request), call.kernel.name(), named->name));
  }
  return {.path = writable_destination(detail::expand_path(named->value)),
          .is_model = true,
          .operands = {operand}};
}

void add_remaining_results(Output& output, const Call& call, const std::vector<Output>& all) {
  for (const Operand& operand : call.operands) {
    if (!is_result(operand)) continue;
    const bool has_own_file =
        std::ranges::any_of(all, [&](const Output& o) { return o.is_model && saves(o, operand); });
    if (operand.model && !has_own_file) {
      throw UsageError(fmt::format(
          "'{0}' comes from a model file, and so is saved as one: write --output {0}=FILE",
          operand.parameter.name));
    }
    // Left out, a tensor of the inputs would reach the output with its old values.
    const bool is_in_inputs = call.inputs && operand_from_inputs(call.inputs, operand.parameter);
    if (!has_own_file || is_in_inputs) output.operands.push_back(&operand);
  }
}

void check_destroys_no_input(const Output& output, const Call& call) {
  const auto is_replaced = [&](const safetensors::Reader* file) {
    std::error_code absent;
    return file != nullptr && std::filesystem::equivalent(file->path(), output.path, absent);
  };
  if (output.path.extension() == ".kiln") {
    throw UsageError(fmt::format("--output writes safetensors, but {} is named as kernel text is",
                                 quote(output.path.native())));
  }
  if (is_replaced(base_of(output, call))) return;
  if (is_replaced(call.inputs.get())) {
    throw UsageError(fmt::format("--output would replace the inputs {} with '{}' alone",
                                 quote(output.path.native()),
                                 output.operands.front()->parameter.name));
  }
  for (const Operand& operand : call.operands) {
    if (!is_replaced(operand.model.get())) continue;
    throw UsageError(fmt::format("--output would replace {}, which holds '{}', with other tensors",
                                 quote(output.path.native()), operand.parameter.name));
  }
}

std::string name_in(const Output& output, const Operand& operand, const Member& member) {
  const bool has_own_name = operand.is_list || operand.model;
  return output.is_model && has_own_name ? member.name : operand.name_of(member);
}

void write_output(Replacement& file, const Output& output, const Call& call,
                  const PlacedCall& results) {
  std::vector<safetensors::Item> items;
  std::set<std::string, std::less<>> replaced;
  for (const Operand* operand : output.operands) {
    for (const Member& member : operand->members) {
      const std::string name = name_in(output, *operand, member);
      items.push_back({.entry = {.name = name,
                                 .dtype = std::string(safetensors::spelling_of(member.type.dtype)),
                                 .shape = member.type.shape,
                                 .size = member.byte_size()},
                       .bytes = results.bytes_of(member)});
      replaced.insert(output.is_model ? name : operand->parameter.name);
    }
  }
  const safetensors::Reader* base = base_of(output, call);
  if (base == nullptr) return safetensors::write(file, std::move(items), {});
  for (const safetensors::Entry& entry : base->entries()) {
    if (replaced.contains(output.is_model ? entry.name : parameter_of(entry))) continue;
    items.push_back({.entry = entry, .source = base});
  }
  safetensors::write(file, std::move(items), base->metadata());
}

}  // namespace

std::vector<Output> plan_outputs(const Call& call, const std::vector<std::string>& requests) {
  std::vector<Output> outputs;
  std::set<std::filesystem::path> paths;
  for (const std::string& request : requests) {
    outputs.push_back(parse_output(call, request));
    if (!paths.insert(outputs.back().path).second) {
      throw UsageError(fmt::format("--output names {} twice", quote(outputs.back().path.native())));
    }
  }
  for (Output& output : outputs) {
    if (!output.is_model) add_remaining_results(output, call, outputs);
    check_destroys_no_input(output, call);
  }
  return outputs;
}

void write_outputs(const std::vector<Output>& outputs, const Call& call,
                   const PlacedCall& results) {
  std::deque<Replacement> files;
  for (const Output& output : outputs) {
    write_output(files.emplace_back(output.path), output, call, results);
    files.back().finish();
  }
  for (Replacement& file : files) file.commit();
}

}  // namespace kiln::cli
