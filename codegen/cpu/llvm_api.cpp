#include "codegen/cpu/llvm_api.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <vector>

#include "codegen/cpu/llvm_fatal_error.hpp"
#include "codegen/loader/search.hpp"
#include "kiln/detail/path.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::codegen {
namespace {

namespace fs = std::filesystem;

constexpr unsigned oldest_major = 16;

/// Of a name such as libLLVM-16.so.1 or libLLVM.so.19.1, or else 0.
unsigned major_in_name(const fs::path& path) {
  const std::string name = path.filename();
  unsigned major = 0;
  for (const std::string_view prefix : {"libLLVM-", "libLLVM.so."}) {
    if (name.starts_with(prefix) && name.find(".so") != std::string::npos) {
      std::from_chars(name.data() + prefix.size(), name.data() + name.size(), major);
    }
  }
  return major;
}

/// Paths of one version keep their order.
std::vector<fs::path> newest_first(const std::vector<fs::path>& paths) {
  std::multimap<unsigned, fs::path, std::greater<>> by_version;
  for (const fs::path& path : paths) {
    if (major_in_name(path) >= oldest_major) by_version.emplace(major_in_name(path), path);
  }
  std::vector<fs::path> sorted;
  sorted.reserve(by_version.size());
  for (const auto& [major, path] : by_version) sorted.push_back(path);
  return sorted;
}

std::vector<fs::path> candidates() {
  // By their bare names, so that a version which the host has loaded is not loaded again.
  std::vector<fs::path> names = installed_libraries("libLLVM");
  for (fs::path& name : names) name = name.filename();
  names = newest_first(names);
  if (const std::string conda = detail::variable_value("CONDA_PREFIX"); !conda.empty()) {
    std::ranges::move(newest_first(files_in(detail::expand_path(conda) / "lib", "libLLVM")),
                      std::back_inserter(names));
  }
  std::ranges::move(newest_first(loaded_libraries("libLLVM")), std::back_inserter(names));
  names.emplace_back("libLLVM.so");
  return names;
}

/// An LLVM in the global scope, if there is one. Some export only their C++ symbols.
const link_map* global_llvm() {
  for (const char* symbol : {"LLVMContextCreate", "_ZN4llvm11LLVMContextC1Ev"}) {
    const void* address = dlsym(RTLD_DEFAULT, symbol);
    Dl_info info{};
    void* map = nullptr;
    if (address != nullptr && dladdr1(address, &info, &map, RTLD_DL_LINKMAP) != 0) {
      return static_cast<const link_map*>(map);
    }
  }
  return nullptr;
}

bool has_symbol_versions(const link_map& library) {
  const Elf64_Dyn* entry = library.l_ld;
  while (entry->d_tag != DT_NULL && entry->d_tag != DT_VERDEF) ++entry;
  return entry->d_tag == DT_VERDEF;
}

bool is_replaced(const char* symbol, const char* home) {
  return dlsym(RTLD_DEFAULT, symbol) != SharedLibrary(home, RTLD_NOLOAD).find(symbol);
}

/// An LLVM in the global scope would capture our copy's references to itself; one loaded later
/// cannot, since ours is bound at once. RTLD_DEEPBIND prevents that, but it also bypasses a
/// replaced allocator (a sanitizer, jemalloc), which corrupts the heap. Then only symbol
/// versions, which every distribution's libLLVM has, can keep the two apart.
int binding_flags() {
  const link_map* rival = global_llvm();
  if (rival == nullptr) return 0;
  if (!is_replaced("malloc", "libc.so.6") && !is_replaced("_Znwm", "libstdc++.so.6")) {
    return RTLD_DEEPBIND;
  }
  if (has_symbol_versions(*rival)) return 0;
  throw CompileError(fmt::format(
      "cannot compile for the CPU: {} exports another LLVM, which Kiln's cannot be kept apart from "
      "in a process that replaces malloc\n  fix: hide those symbols or load them RTLD_LOCAL, or "
      "fill the cache beforehand with `kiln compile`",
      *rival->l_name != '\0' ? detail::printable(rival->l_name) : "this program"));
}

}  // namespace

LlvmApi::LlvmApi(const SharedLibrary& library) : path(library.path()) {
  // LLVMGetVersion came with the oldest version that Kiln takes.
  if (library.find("LLVMContextCreate") != nullptr && library.find("LLVMGetVersion") == nullptr) {
    throw Unusable(fmt::format("is older than LLVM {}", oldest_major));
  }
  KILN_LLVM_FUNCTIONS(KILN_BIND)
  parser_frees_buffer = library.find("LLVMParseIRInContext2") == nullptr;
  library.bind(parse_ir, parser_frees_buffer ? "LLVMParseIRInContext" : "LLVMParseIRInContext2");

  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  version = fmt::format("{}.{}.{}", major, minor, patch);

  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
}

std::shared_ptr<const LlvmApi> LlvmApi::load(const fs::path& override_path) {
  const std::vector<fs::path> loaded_before = loaded_libraries("libLLVM");
  Search search({.consequence = "cannot compile for the CPU",
                 .noun = "LLVM 16 or later",
                 .setting = "KILN_LIBLLVM",
                 .install = "install it, such as with `apt install libllvm19`"},
                binding_flags());
  std::shared_ptr<const LlvmApi> api;
  const auto adopt = [&](const SharedLibrary& library) {
    api = std::make_shared<LlvmApi>(library);
  };
  if (!search.run(override_path, candidates, adopt)) throw CompileError(search.failure());

  // A library has one handler, and one that the host loaded may have the host's.
  if (std::find(loaded_before.begin(), loaded_before.end(), api->path) == loaded_before.end()) {
    api->LLVMInstallFatalErrorHandler(FatalErrorScope::handle);
  }
  return api;
}

}  // namespace kiln::codegen
