// NVRTC, opened at run time: CUDA C++ in, a cubin out. It needs no driver and no device.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "codegen/cuda/resources.hpp"
#include "codegen/target.hpp"

namespace kiln::codegen {

class Nvrtc {
 public:
  struct Output {
    std::string cubin, log, ptx;
  };

  /// The library at `override_path`, or when that is empty the first one found whose cubins the
  /// driver can load. `driver_version` is cuDriverGetVersion's, or 0 when there is no driver to
  /// suit. The result lives as long as the process. Throws CompileError, listing what was tried.
  static const Nvrtc& open(const std::filesystem::path& override_path, int driver_version);

  /// Such as "13.0".
  [[nodiscard]] std::string version() const;
  [[nodiscard]] const std::filesystem::path& path() const;

  /// Never contracts a multiply and an add. Many threads may compile at once.
  /// Throws CompileError with NVRTC's log.
  [[nodiscard]] Output compile(std::string_view source, const Target& target,
                               bool want_ptx = false) const;

 private:
  struct Library;

  explicit Nvrtc(std::shared_ptr<const Library> library) : library_(std::move(library)) {}

  std::shared_ptr<const Library> library_;
};

}  // namespace kiln::codegen
