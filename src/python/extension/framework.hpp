// How the objects of one Python type are read. kiln/_frameworks.py decides, once for each type.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

namespace kiln::python {

/// The library that owns a type of tensor. Each callable is None where the library needs none.
struct Framework {
  explicit Framework(nanobind::handle description);

  /// Null where the type lacks DLPack's C exchange API. `export_tensor` then serves.
  const DLPackExchangeAPI* exchange = nullptr;
  nanobind::object export_tensor, current_stream;
  nanobind::object is_grad_enabled, is_negated, mark_written;
  bool is_immutable;

  [[nodiscard]] void* stream_on(int device) const;
};

struct TypeInfo {
  enum class Kind : std::uint8_t { unknown, boolean, integer, real, tensor, refused };

  Kind kind = Kind::unknown;
  const Framework* framework = nullptr;
  /// Why a tensor of a refused type cannot be used.
  std::string problem;
};

/// The result lives as long as the process.
const TypeInfo& type_info_of(nanobind::handle object);

}  // namespace kiln::python
