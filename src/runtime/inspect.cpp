#include "src/runtime/inspect.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ir/parse.hpp"
#include "ir/passes/pipeline.hpp"
#include "ir/print.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/deploy/kernel_text.hpp"
#include "src/runtime/loaded_kernel.hpp"
#include "src/runtime/search.hpp"
#include "src/signature/describe.hpp"
#include "src/signature/request.hpp"

namespace kiln::runtime {
namespace {

signature::Call describe_call(const LoadedKernel& kernel, Kernel::Arguments arguments,
                              const codegen::Target& target) {
  signature::Call call;
  kernel.signature().bind(arguments, signature::Purpose::describe, call);
  if (call.members.empty())
    throw ArgumentError(kernel.ir().name + ": an empty list needs no binary");
  if (call.device.kind != device_for(target).kind) {
    throw ArgumentError(fmt::format("{}: the tensors are on {}, but the target is {}",
                                    kernel.ir().name, signature::describe(call.device),
                                    target.name()));
  }
  return call;
}

}  // namespace

std::vector<ParameterInfo> parameters_of(const Kernel& kernel) {
  const ir::Kernel& code = Access::of(kernel).ir();
  std::vector<ParameterInfo> result;
  for (const ir::Parameter& p : std::span(code.parameters).first(code.declared_parameters())) {
    result.push_back({p.name, print_parameter(code, p), p.is_tensor(), p.is_read, p.is_written,
                      p.may_be_omitted(), p.per_member});
  }
  return result;
}

std::string documentation_of(const Kernel& kernel) { return Access::of(kernel).ir().documentation; }

bool is_tiled(const Kernel& kernel) { return Access::of(kernel).ir().is_tiled(); }

std::vector<std::string> library_kernel_names() { return kernels::kernel_names(); }

std::vector<Kernel> load_all(const Runtime& runtime, const std::filesystem::path& path) {
  std::vector<Kernel> result;
  for (ir::Kernel& kernel : ir::parse_path(path, kernels::module_text)) {
    result.push_back(Access::wrap(runtime, std::move(kernel)));
  }
  return result;
}

std::optional<TensorType> infer_tensor(const Kernel& kernel, Kernel::Arguments arguments,
                                       std::string_view parameter) {
  const LoadedKernel& loaded = Access::of(kernel);
  const std::vector<ir::Parameter>& parameters = loaded.ir().parameters;
  const auto wanted = std::find_if(parameters.begin(), parameters.end(),
                                   [&](const ir::Parameter& p) { return p.name == parameter; });
  signature::Call call;
  loaded.signature().bind(arguments, signature::Purpose::infer, call);
  if (wanted == parameters.end() || !wanted->is_tensor() || call.is_list) return std::nullopt;

  std::optional<DType> dtype;
  std::optional<std::vector<std::int64_t>> shape;
  if (!wanted->type.is_variable()) dtype = wanted->type.dtype;
  for (std::size_t i = 0; i < call.parameter_count; ++i) {
    const Tensor* tensor = call.arguments(0)[i].tensor;
    if (tensor == nullptr || !parameters[i].is_tensor()) continue;
    if (parameters[i].type == wanted->type) dtype = tensor->dtype();
    if (parameters[i].is_erased && wanted->is_erased)
      shape.emplace(tensor->shape().begin(), tensor->shape().end());
  }
  if (!wanted->is_erased) {
    shape.emplace();
    for (const ir::Axis& axis : wanted->axes) {
      const std::int64_t size = axis.dimension < 0 ? axis.size : call.dimensions(0)[axis.dimension];
      if (size < 0) return std::nullopt;
      if (!axis.is_optional || size != 1 || !shape->empty()) shape->push_back(size);
    }
  }
  if (!dtype || !shape) return std::nullopt;
  return TensorType{*dtype, *shape};
}

std::vector<Precompiled> precompile(const Kernel& kernel, Kernel::Arguments arguments,
                                    std::string_view target, bool explain) {
  const LoadedKernel& loaded = Access::of(kernel);
  const codegen::Target parsed = codegen::Target::parse(target);
  const signature::Call call = describe_call(loaded, arguments, parsed);
  std::vector<Precompiled> result;
  for (const ir::Specialization& group : std::span(call.groups).first(call.group_count)) {
    const Compilation compilation = loaded.engine().compiler.aim(loaded.ir(), group, parsed);
    const cache::Lookup lookup = cache_binary(loaded.engine(), compilation);
    result.push_back({lookup.entry.key.id(), parsed.name(), lookup.was_cached});
    if (explain) result.back().grids = compilation.explain(lookup.entry);
  }
  return result;
}

std::string manifest_lines(const Kernel& kernel, Kernel::Arguments arguments,
                           std::string_view target) {
  const LoadedKernel& loaded = Access::of(kernel);
  const signature::Call call = describe_call(loaded, arguments, codegen::Target::parse(target));
  const auto text = deploy::KernelText::of(loaded.ir(), kernels::module_text);
  std::string lines = text.files.empty() ? "" : text.definition() + '\n';
  for (const ir::Specialization& group : std::span(call.groups).first(call.group_count)) {
    lines += text.reference() + signature::to_words(loaded.ir(), group) + '\n';
  }
  return lines;
}

std::vector<StageDump> dump_stages(const Kernel& kernel, Kernel::Arguments arguments,
                                   std::string_view target, std::string_view last) {
  const LoadedKernel& loaded = Access::of(kernel);
  const codegen::Target parsed = codegen::Target::parse(target);
  const signature::Call call = describe_call(loaded, arguments, parsed);
  const Compiler& compiler = loaded.engine().compiler;
  const Compilation aimed = compiler.aim(loaded.ir(), call.groups.front(), parsed);
  std::vector<StageDump> dumps{{"parsed", ir::print(loaded.ir())}};
  const auto is_done = [&] { return dumps.back().name == last; };
  try {
    const ir::Program program = ir::lower(loaded.ir(), aimed.specialization,
                                          [&](std::string_view step, const ir::Kernel& code) {
                                            if (!is_done())
                                              dumps.push_back({std::string(step), ir::print(code)});
                                          });
    if (auto text = is_done() ? std::nullopt : codegen::scheduled_text(program, parsed))
      dumps.push_back({"scheduled", std::move(*text)});
    if (!is_done()) dumps.push_back({"source", codegen::generate(program, parsed).source});
    if (is_done() || program.stages.empty()) return dumps;
    codegen::Built built = codegen::build(dumps.back().text, parsed, compiler.toolchain(), true);
    dumps.push_back({"assembly", std::move(built.assembly)});
  } catch (const CompileError&) {
    if (!is_done()) throw;
  }
  return dumps;
}

}  // namespace kiln::runtime
