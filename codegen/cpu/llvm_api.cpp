#include "codegen/cpu/llvm_api.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "codegen/cpu/llvm_fatal_error.hpp"
#include "codegen/loader/search.hpp"
#include "kiln/detail/text.hpp"

namespace kiln::codegen {
namespace {

namespace fs = std::filesystem;

constexpr unsigned oldest_major = 16;
constexpr unsigned newest_major = 22;

std::vector<fs::path> candidates() {
  std::vector<fs::path> names;
  for (unsigned major = newest_major; major >= oldest_major; --major) {
    if (major >= 18) {
      names.emplace_back(fmt::format("libLLVM.so.{}.1", major));
    } else {
      names.emplace_back(fmt::format("libLLVM-{}.so.1", major));
    }
    names.emplace_back(fmt::format("libLLVM-{}.so", major));
  }
  if (const char* conda = secure_getenv("CONDA_PREFIX"); conda != nullptr && *conda != '\0') {
    for (const fs::path& name : std::vector(names)) names.push_back(conda / ("lib" / name));
  }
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
