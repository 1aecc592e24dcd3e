#include <fmt/format.h>

#include "src/kernels/library.hpp"
#include "src/runtime/inspect.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/json.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

Json to_json(const std::vector<Kernel>& kernels) {
  Json list = Json::array();
  for (const Kernel& kernel : kernels) {
    Json parameters = Json::array();
    for (const runtime::ParameterInfo& parameter : runtime::parameters_of(kernel)) {
      parameters.push_back({{"name", parameter.name},
                            {"declaration", parameter.declaration},
                            {"optional", parameter.is_optional}});
    }
    list.push_back({{"name", kernel.name()},
                    {"signature", kernel.signature()},
                    {"documentation", runtime::documentation_of(kernel)},
                    {"parameters", parameters}});
  }
  return list;
}

struct CheckedFile {
  std::string path;
  std::vector<Kernel> kernels;
  std::optional<std::string> error;
  bool is_diagnostic = false;
};

CheckedFile check_file(const Runtime& runtime, const std::string& path) {
  try {
    return {.path = path, .kernels = runtime::load_all(runtime, path)};
  } catch (const CompileError& error) {
    return {.path = path, .error = error.what(), .is_diagnostic = true};
  } catch (const Error& error) {
    return {.path = path, .error = error.what()};
  }
}

void print(const CheckedFile& file) {
  if (file.error) {
    // A diagnostic starts with its place, as editors expect.
    return fmt::print(stderr, "{}{}",
                      file.is_diagnostic ? "" : "kiln: ", printable_lines(*file.error));
  }
  fmt::print("{}: ok\n", detail::printable(file.path));
  for (const Kernel& kernel : file.kernels) {
    fmt::print("{}", printable_lines(kernel.signature(), "  "));
  }
}

[[noreturn]] void refuse_name(const std::string& name) {
  const std::vector<std::string> names = runtime::library_kernel_names();
  throw UsageError(fmt::format("{} is not a library kernel ({}){}", quote(name),
                               fmt::join(names, ", "), detail::suggestion(name, names)));
}

}  // namespace

int print_library_source(const std::string& name, bool json) {
  const std::optional<std::string_view> text = kernels::module_text(name);
  if (!text) refuse_name(name);
  json ? print_json({{"name", name}, {"source", *text}}) : fmt::print("{}", *text);
  return 0;
}

int list_kernels(const std::string& name, bool json) {
  const Runtime runtime(options_without_bundles());
  std::vector<Kernel> kernels;
  for (const std::string& known : runtime::library_kernel_names()) {
    if (name.empty() || name == known) kernels.push_back(runtime.kernel(known));
  }
  if (kernels.empty()) refuse_name(name);
  if (json) {
    print_json({{"kernels", to_json(kernels)}});
    return 0;
  }
  std::vector<std::string> paragraphs;
  paragraphs.reserve(kernels.size());
  for (const Kernel& kernel : kernels) {
    paragraphs.push_back(printable_lines(kernel.signature()) +
                         printable_lines(runtime::documentation_of(kernel), "    "));
  }
  fmt::print("{}", fmt::join(paragraphs, "\n"));
  return 0;
}

int check_files(const std::vector<std::string>& paths, bool json) {
  const Runtime runtime(options_without_bundles());
  Json files = Json::array();
  bool all_ok = true;
  for (const std::string& path : paths) {
    const CheckedFile file = check_file(runtime, path);
    all_ok = all_ok && !file.error;
    if (!json) print(file);
    files.push_back({{"path", path},
                     {"kernels", to_json(file.kernels)},
                     {"error", file.error ? Json(*file.error) : Json()}});
  }
  if (json) print_json({{"files", files}});
  return all_ok ? 0 : exit_failure;
}

}  // namespace kiln::cli
