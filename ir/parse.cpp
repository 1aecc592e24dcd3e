#include "ir/parse.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "ir/accumulators.hpp"
#include "ir/lowering/lowering.hpp"
#include "ir/placement.hpp"
#include "ir/verify.hpp"

namespace kiln::ir {
namespace {

using Modules = std::shared_ptr<const syntax::ModuleLoader>;

const syntax::Definition* kernel_named(const syntax::Module& module, std::string_view name) {
  for (const syntax::Definition& kernel : module.tree.kernels) {
    if (kernel.name.text == name) return &kernel;
  }
  return nullptr;
}

/// Lowering copies a value to tell it from its other uses, which text cannot spell.
void drop_copies(Block& block, const Kernel& kernel, std::vector<Value>& originals) {
  const auto follow = [&](Value& value) { value = originals[value]; };
  const auto is_copy = [&](const Op& op) {
    return op.code == Opcode::cast && kernel.type(op.result()) == kernel.type(op.operands[0]);
  };
  for (Op& op : block.ops) {
    std::ranges::for_each(op.operands, follow);
    for (Block& inner : op.blocks) drop_copies(inner, kernel, originals);
    if (is_copy(op)) originals[op.result()] = op.operands[0];
  }
  std::erase_if(block.ops, is_copy);
  std::ranges::for_each(block.yields, follow);
}

Kernel finished(Kernel kernel, const Modules& modules) {
  std::vector<Value> originals(kernel.values.size());
  std::iota(originals.begin(), originals.end(), 0);
  drop_copies(kernel.body, kernel, originals);
  for (Parameter& parameter : kernel.parameters) {
    for (Value& extent : parameter.extents) extent = originals[extent];
  }
  kernel.sources = modules->sources();
  kernel.modules = modules;
  verify(kernel);
  check_placement(kernel);
  clear_accumulators(kernel);
  return kernel;
}

Kernel derive(const syntax::Name& primal, const syntax::Name& name, const Modules& modules,
              std::size_t& size) {
  const syntax::Module& root = modules->root();
  std::vector<const syntax::Module*> searched{&root};
  searched.insert(searched.end(), root.imports.begin(), root.imports.end());
  for (const syntax::Module* module : searched) {
    const syntax::Definition* found = kernel_named(*module, primal.text);
    if (found == nullptr) continue;
    if (found->primal) fail(primal.location, "a derived kernel has no derivative of its own");
    return finished(lowering::lower_derivative(*module, *found, name, size), modules);
  }
  fail(primal.location, fmt::format("unknown kernel '{}'", primal.text));
}

std::vector<Kernel> lower_root(const Modules& modules) {
  const syntax::Module& module = modules->root();
  std::size_t size = 0;
  for (const syntax::Definition& function : module.tree.functions) {
    lowering::check_function(module, function, size);
  }
  for (const syntax::Definition& derivative : module.tree.derivatives) {
    const auto& [name, where] = derivative.name;
    const auto is_its_function = [&](const syntax::Definition* function) {
      return lowering::is_derivative_of(derivative, *function);
    };
    if (!module.symbols.contains(name) ||
        std::ranges::none_of(module.symbols.at(name).functions, is_its_function))
      fail(where,
           fmt::format("this file has no function '{}' whose parameters have these names", name));
    lowering::check_function(module, derivative, size);
  }
  std::vector<Kernel> kernels;
  std::set<std::string_view> names;
  for (const syntax::Definition& definition : module.tree.kernels) {
    const auto& [name, where] = definition.name;
    if (!names.insert(name).second) fail(where, fmt::format("kernel '{}' is defined twice", name));
    kernels.push_back(definition.primal
                          ? derive(*definition.primal, definition.name, modules, size)
                          : finished(lowering::lower_kernel(module, definition, size), modules));
  }
  return kernels;
}

}  // namespace

std::vector<Kernel> parse_path(const std::filesystem::path& path, const Library& library) {
  const auto loader = std::make_shared<syntax::ModuleLoader>(library);
  loader->load_path(path);
  return lower_root(loader);
}

std::vector<Kernel> parse_text(SourceFile source, const Library& library) {
  const auto loader = std::make_shared<syntax::ModuleLoader>(library);
  loader->load_text(std::move(source));
  return lower_root(loader);
}

Kernel derivative_of(const Kernel& kernel) {
  std::string name = "grad_" + kernel.name;
  while (kernel_named(kernel.modules->root(), name) != nullptr) name += '_';
  std::size_t size = 0;
  Kernel result =
      derive({kernel.name, kernel.location}, {name, kernel.location}, kernel.modules, size);
  SourceFile first = *result.sources.front();
  first.text += fmt::format("\nkernel {} = derivative({})\n", name, kernel.name);
  result.sources.front() = std::make_shared<const SourceFile>(std::move(first));
  return result;
}

}  // namespace kiln::ir
