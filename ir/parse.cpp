#include "ir/parse.hpp"

#include <fmt/format.h>

#include <set>

#include "ir/lowering/lowering.hpp"
#include "ir/placement.hpp"
#include "ir/verify.hpp"

namespace kiln::ir {
namespace {

std::vector<Kernel> lower_module(const syntax::Module& module, const syntax::ModuleLoader& loader) {
  std::size_t size = 0;
  for (const syntax::Definition& function : module.tree.functions) {
    lowering::Lowering(module, size).check_function(function);
  }
  std::vector<Kernel> kernels;
  std::set<std::string_view> names;
  for (const syntax::Definition& definition : module.tree.kernels) {
    const auto& [name, where] = definition.name;
    if (!names.insert(name).second) fail(where, fmt::format("kernel '{}' is defined twice", name));
    Kernel& kernel =
        kernels.emplace_back(lowering::Lowering(module, size).lower_kernel(definition));
    kernel.sources = loader.sources();
    verify(kernel);
    check_placement(kernel);
  }
  return kernels;
}

}  // namespace

std::vector<Kernel> parse_path(const std::filesystem::path& path, const Library& library) {
  syntax::ModuleLoader loader(library);
  return lower_module(loader.load_path(path), loader);
}

std::vector<Kernel> parse_text(SourceFile source, const Library& library) {
  syntax::ModuleLoader loader(library);
  return lower_module(loader.load_text(std::move(source)), loader);
}

}  // namespace kiln::ir
