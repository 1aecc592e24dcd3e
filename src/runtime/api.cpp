#include <fmt/format.h>

#include "ir/parse.hpp"
#include "ir/print.hpp"
#include "kiln/detail/path.hpp"
#include "kiln/detail/text.hpp"
#include "kiln/kiln.hpp"
#include "src/kernels/library.hpp"
#include "src/runtime/choose_kernel.hpp"
#include "src/runtime/cpu/float_environment.hpp"
#include "src/runtime/loaded_kernel.hpp"

namespace kiln {

std::string_view version() { return KILN_VERSION; }

std::string_view Kernel::name() const { return kernel_->ir().name; }

std::string Kernel::signature() const { return print_signature(kernel_->ir()); }

void Kernel::operator()(Arguments arguments, const CallOptions& options) const {
  kernel_->run(arguments, options);
}

void Kernel::prepare(Arguments arguments) const { kernel_->prepare(arguments); }

std::size_t Kernel::workspace_size(Arguments arguments) const {
  return kernel_->prepare(arguments);
}

Tuning Kernel::tune(Arguments arguments) const { return kernel_->tune(arguments); }

Runtime::Runtime(Options options)
    : engine_(std::make_shared<runtime::Engine>(std::move(options))) {}

Kernel Runtime::kernel(std::string_view name) const {
  const runtime::cpu::FloatEnvironment ieee;
  if (const auto text = kernels::module_text(name)) {
    for (ir::Kernel& kernel :
         ir::parse_text({fmt::format("{}.kiln", name), std::string(*text)}, kernels::module_text)) {
      if (kernel.name == name) return runtime::Access::wrap(*this, std::move(kernel));
    }
  }
  const std::vector<std::string> names = kernels::kernel_names();
  std::string hint = detail::suggestion(name, names);
  if (hint.empty()) hint = fmt::format("; it has {}", fmt::join(names, ", "));
  throw ArgumentError(
      fmt::format("the library has no kernel '{}'{}", detail::printable(name), hint));
}

Kernel Runtime::load(const std::filesystem::path& path, std::string_view name) const {
  const runtime::cpu::FloatEnvironment ieee;
  const std::string origin = fmt::format("'{}'", detail::printable(path.string()));
  return runtime::Access::wrap(
      *this, runtime::choose_kernel(ir::parse_path(detail::expand_path(path), kernels::module_text),
                                    name, origin));
}

Kernel Runtime::parse(std::string_view text, std::string_view name) const {
  const runtime::cpu::FloatEnvironment ieee;
  return runtime::Access::wrap(
      *this,
      runtime::choose_kernel(ir::parse_text({"<text>", std::string(text)}, kernels::module_text),
                             name, "the text"));
}

void Runtime::check() const { engine_->devices.raise_failure(); }

Stats Runtime::stats() const { return engine_->stats(); }

}  // namespace kiln
