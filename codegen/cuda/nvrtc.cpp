#include "codegen/cuda/nvrtc.hpp"

#include <fmt/format.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>
#include <vector>

#include "codegen/compiler_log.hpp"
#include "codegen/cuda/nvrtc_search.hpp"
#include "codegen/loader/open_once.hpp"
#include "codegen/loader/search.hpp"
#include "kiln/detail/internal_error.hpp"
#include "kiln/detail/text.hpp"

#define KILN_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion)               \
  X(nvrtcGetErrorString)        \
  X(nvrtcGetNumSupportedArchs)  \
  X(nvrtcGetSupportedArchs)     \
  X(nvrtcCreateProgram)         \
  X(nvrtcDestroyProgram)        \
  X(nvrtcCompileProgram)        \
  X(nvrtcGetProgramLogSize)     \
  X(nvrtcGetProgramLog)         \
  X(nvrtcGetCUBINSize)          \
  X(nvrtcGetCUBIN)              \
  X(nvrtcGetPTXSize)            \
  X(nvrtcGetPTX)

namespace kiln::codegen {
namespace {

using Version = std::pair<int, int>;

// Before 12.1 a kernel's parameters are limited to 4 KiB, too little for a table of tensors.
constexpr Version oldest_version{12, 1};
constexpr int oldest_sm = 75;

// A cubin runs on the later minor versions of its major one, unless it is for one of NVIDIA's
// systems on a chip.
constexpr std::array tegra_sms{87, 88, 101};

std::string install_command(int driver_version) {
  const bool needs_12 = driver_version / 1000 == 12;
  return fmt::format("run `pip install nvidia-cuda-nvrtc{}`", needs_12 ? "-cu12" : "");
}

}  // namespace

struct Nvrtc::Library {
#define KILN_DECLARE(name) decltype(&::name) name = nullptr;
  KILN_NVRTC_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE

  std::filesystem::path path;
  Version release;
  std::vector<int> architectures;

  /// Throws Unusable.
  Library(const SharedLibrary& library, int driver_version) : path(library.path()) {
    KILN_BIND(nvrtcVersion)
    nvrtcVersion(&release.first, &release.second);
    require_version(driver_version);
    KILN_NVRTC_FUNCTIONS(KILN_BIND)

    int count = 0;
    nvrtcGetNumSupportedArchs(&count);
    architectures.resize(static_cast<std::size_t>(count));
    nvrtcGetSupportedArchs(architectures.data());
    load_builtins(driver_version);
  }

  [[nodiscard]] std::string version() const {
    return fmt::format("{}.{}", release.first, release.second);
  }

  void require_version(int driver_version) const {
    if (release < oldest_version) {
      throw Unusable(fmt::format("is NVRTC {}, and Kiln needs {}.{} or later", version(),
                                 oldest_version.first, oldest_version.second));
    }
    // Within a major version, cubins from a newer compiler load on an older driver.
    if (driver_version != 0 && release.first > driver_version / 1000) {
      throw Unusable(fmt::format("is NVRTC {}, too new for a driver that supports CUDA {}.{}",
                                 version(), driver_version / 1000, driver_version % 1000 / 10),
                     install_command(driver_version) + ", or update the driver");
    }
  }

  /// NVRTC asks ld.so for its builtins by bare name, which misses a copy beside it unless that
  /// copy is already loaded.
  void load_builtins(int driver_version) const {
    const std::string file = "libnvrtc-builtins.so." + version();
    std::error_code ignored;
    if (SharedLibrary(path.parent_path() / file) ||
        SharedLibrary(std::filesystem::weakly_canonical(path, ignored).parent_path() / file)) {
      return;
    }
    // It may find them elsewhere, so let it speak for itself.
    try {
      (void)compile("", fmt::format("sm_{}", oldest_sm), false);
    } catch (const CompileError& error) {
      throw Unusable(fmt::format("has no {} beside it{}", file, indented(error.what())),
                     fmt::format("copy {} there, or {}", file, install_command(driver_version)));
    }
  }

  [[nodiscard]] std::vector<std::string> options_for(const std::string& architecture) const {
    // A real architecture gives a cubin; PTX would need a driver as new as this compiler.
    std::vector<std::string> options{"--gpu-architecture=" + architecture,
                                     "--fmad=false",
                                     "--generate-line-info",
                                     "--ptxas-options=-v",
                                     "--no-source-include",
                                     "--diag-suppress=177",  // Unused names would bury an error.
                                     "--modify-stack-limit=false"};
    // A fifth off a small kernel's time. --Ofast-compile gains as much, but by optimizing less.
    if (release >= Version{12, 4}) options.emplace_back("--minimal");
    // NVRTC's own cache starts the driver, which breaks a host that forks later, and its hits
    // come without the ptxas log.
    if (release >= Version{12, 9}) options.emplace_back("--no-cache");
    return options;
  }

  /// The highest architecture that it knows and whose cubins run on `sm`, or else 0.
  [[nodiscard]] int nearest_to(int sm) const {
    int nearest = 0;
    for (const int known : architectures) {
      const bool stands_in =
          known < sm && known / 10 == sm / 10 && std::ranges::count(tegra_sms, known) == 0;
      if (known == sm || stands_in) nearest = std::max(nearest, known);
    }
    return nearest;
  }

  [[nodiscard]] std::string architecture_for(const Target& target) const {
    detail::expect(target.kind == Target::Kind::cuda, "NVRTC was given a CPU target");
    if (target.sm() < oldest_sm) {
      throw CompileError(fmt::format(
          "cannot compile for {}: Kiln needs sm_{} (Turing) or later; run on the CPU instead",
          target.name(), oldest_sm));
    }
    const int nearest = nearest_to(target.sm());
    if (nearest == 0) {
      throw CompileError(fmt::format(
          "NVRTC {} at {} does not know {}; install a newer one, and set KILN_LIBNVRTC to its path",
          version(), detail::printable(path.native()), target.name()));
    }
    // The suffix of a name such as sm_90a would tie the cubin to that one version.
    return nearest == target.sm() ? target.name() : fmt::format("sm_{}", nearest);
  }

  void check(nvrtcResult result, std::string_view log = {}) const {
    if (result == NVRTC_SUCCESS) return;
    throw CompileError(fmt::format("NVRTC {} failed with {}{}", version(),
                                   nvrtcGetErrorString(result), indented(log)));
  }

  template <typename GetSize, typename Get>
  std::string fetch(nvrtcProgram program, GetSize get_size, Get get) const {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(get(program, bytes.data()));
    return bytes;
  }

  [[nodiscard]] Output compile(const std::string& source, const std::string& architecture,
                               bool want_ptx) const {
    const std::vector<std::string> options = options_for(architecture);
    std::vector<const char*> arguments(options.size());
    std::transform(options.begin(), options.end(), arguments.begin(),
                   [](const std::string& option) { return option.c_str(); });

    nvrtcProgram program = nullptr;
    check(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
    const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)> owner(&program,
                                                                             nvrtcDestroyProgram);
    const nvrtcResult result =
        nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());

    const auto text = [](const std::string& bytes) { return bytes.substr(0, bytes.find('\0')); };
    Output output{.architecture = architecture};
    output.log = text(fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog));
    check(result, output.log);
    output.cubin = fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
    if (want_ptx) output.ptx = text(fetch(program, nvrtcGetPTXSize, nvrtcGetPTX));
    return output;
  }
};

const Nvrtc& Nvrtc::open(const std::filesystem::path& override_path, int driver_version, int sm) {
  return open_once<Nvrtc>(std::tuple(override_path, driver_version / 1000, sm), [&] {
    Search search({.consequence = "cannot compile for a GPU",
                   .noun = "NVRTC",
                   .setting = "KILN_LIBNVRTC",
                   .install = install_command(driver_version)});
    std::shared_ptr<const Library> best;
    const auto adopt = [&](const SharedLibrary& found) {
      const auto library = std::make_shared<const Library>(found, driver_version);
      if (!best || library->nearest_to(sm) > best->nearest_to(sm)) best = library;
      if (sm >= oldest_sm && library->nearest_to(sm) != sm) throw Unusable("does not know the GPU");
    };
    const auto candidates = [&] { return nvrtc_candidates(driver_version); };
    if (!search.run(override_path, candidates, adopt) && !best)
      throw CompileError(search.failure());
    return std::unique_ptr<Nvrtc>(new Nvrtc(best));
  });
}

std::string Nvrtc::version() const { return library_->version(); }

const std::filesystem::path& Nvrtc::path() const { return library_->path; }

Nvrtc::Output Nvrtc::compile(std::string_view source, const Target& target, bool want_ptx) const {
  return library_->compile(std::string(source), library_->architecture_for(target), want_ptx);
}

}  // namespace kiln::codegen
