// What Kiln's own tools need beyond the public API. None of it is installed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/report.hpp"
#include "ir/quarter.hpp"
#include "ir/scalar.hpp"
#include "kiln/kiln.hpp"

namespace kiln::runtime {

struct ParameterInfo {
  std::string name;
  /// As written in the signature, such as "m: inout M[*n]".
  std::string declaration;
  bool is_tensor = false;
  bool is_read = true;
  bool is_written = false;
  /// Whether a call may leave it out.
  bool is_optional = false;
  /// Whether a list call takes one for each member.
  bool takes_list = false;
};

std::vector<ParameterInfo> parameters_of(const Kernel& kernel);

/// The comment above the kernel, without its slashes.
std::string documentation_of(const Kernel& kernel);

/// Whether it has a grid, so that its results agree between targets only within rounding.
bool is_tiled(const Kernel& kernel);

/// That rounding, as a share of a result's largest value, for a call with a tensor of this dtype:
/// two steps of a 16-bit float, since even an f32 result may have passed through it, or else room
/// for a long sum in f32. Two steps of an 8-bit float would let almost any result pass, so it
/// counts as bf16.
constexpr double tile_tolerance(DType dtype) {
  if (dtype == DType::bf16 || ir::is_quarter(dtype)) return 0x1p-6;
  return dtype == DType::f16 ? 0x1p-9 : 0x1p-14;
}

/// What a result of this finite size may differ by besides: an 8-bit float may round the other way.
inline double rounding_margin(DType dtype, double size) {
  return ir::is_quarter(dtype) ? ir::format_of(dtype).step_at(size) : 0;
}

std::vector<std::string> library_kernel_names();

/// Every kernel of a file, which may be none. Functions that no kernel calls are checked too.
std::vector<Kernel> load_all(const Runtime& runtime, const std::filesystem::path& path);

struct TensorType {
  DType dtype;
  std::vector<std::int64_t> shape;
};

/// The dtype and shape of a tensor parameter that `arguments` leaves out, where the others decide
/// them. The call must not be a list call.
std::optional<TensorType> infer_tensor(const Kernel& kernel, Kernel::Arguments arguments,
                                       std::string_view parameter);

struct Precompiled {
  /// The name of the cache entry.
  std::string id;
  std::string target;
  bool was_cached = false;
  /// If they were asked for. Their locations live as long as the kernel.
  std::vector<codegen::GridReport> grids;
};

/// Puts the binaries that this call would need on `target` into the disk cache, with no device.
/// A target is "cpu", a CPU level or a GPU such as "sm_90a". Tensors must be on the target's kind
/// of device. They may have null data, which counts as aligned, except for a 0-d tensor on the host
/// that serves as a scalar: it is read. A cache fault is an Error here.
std::vector<Precompiled> precompile(const Kernel& kernel, Kernel::Arguments arguments,
                                    std::string_view target, bool explain = false);

/// The same call as lines of a manifest.
std::string manifest_lines(const Kernel& kernel, Kernel::Arguments arguments,
                           std::string_view target);

struct StageDump {
  std::string name;
  std::string text;
};

/// The kernel after each step of compiling, from "parsed" to "source" and "assembly", for the
/// call's first key. Steps after the one named `last` are left out, and so are their errors.
std::vector<StageDump> dump_stages(const Kernel& kernel, Kernel::Arguments arguments,
                                   std::string_view target, std::string_view last = "assembly");

}  // namespace kiln::runtime
