#include "src/python/extension/dlpack.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string>

#include "src/python/extension/refusal.hpp"

namespace kiln::python {
namespace {

struct Encoding {
  DLDataTypeCode code;
  DType dtype;
};

constexpr std::array<Encoding, 15> encodings{{{kDLFloat, DType::f32},
                                              {kDLBfloat, DType::bf16},
                                              {kDLFloat, DType::f16},
                                              {kDLFloat, DType::f64},
                                              {kDLBool, DType::boolean},
                                              {kDLInt, DType::i8},
                                              {kDLInt, DType::i16},
                                              {kDLInt, DType::i32},
                                              {kDLInt, DType::i64},
                                              {kDLUInt, DType::u8},
                                              {kDLUInt, DType::u16},
                                              {kDLUInt, DType::u32},
                                              {kDLUInt, DType::u64},
                                              {kDLFloat8_e4m3fn, DType::f8e4m3},
                                              {kDLFloat8_e5m2, DType::f8e5m2}}};

DType dtype_of(DLDataType type) {
  for (const auto [code, dtype] : encodings) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  if (type.code == kDLComplex) throw Refusal{"is complex, and Kiln has only real dtypes"};
  if (kDLFloat8_e3m4 <= type.code && type.code <= kDLFloat8_e8m0fnu) {
    throw Refusal{
        "has a dtype that Kiln lacks: its 8-bit floats are float8_e4m3fn and float8_e5m2"};
  }
  throw Refusal{fmt::format("has a dtype that Kiln lacks (DLPack's code {}, with {} bits)",
                            type.code, type.bits * type.lanes)};
}

std::string foreign_device_name(DLDeviceType type) {
  if (type == kDLROCM) return "an AMD GPU (ROCm)";
  if (type == kDLMetal) return "an Apple GPU (MPS)";
  if (type == kDLOneAPI) return "an Intel GPU (XPU)";
  return fmt::format("a device of DLPack's type {}", static_cast<int>(type));
}

Device device_of(DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device::cuda(device.device_id);
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  throw Refusal{fmt::format("is on {}, but Kiln runs only on CPUs and NVIDIA GPUs",
                            foreign_device_name(type))};
}

}  // namespace

Tensor tensor_of(const DLTensor& exported) {
  const auto rank = static_cast<std::size_t>(exported.ndim);
  if (rank > Tensor::max_rank) {
    throw Refusal{fmt::format("has {} axes, but the most is {}", rank, Tensor::max_rank)};
  }
  const Device device = device_of(exported.device);
  Tensor tensor(static_cast<char*>(exported.data) + exported.byte_offset, dtype_of(exported.dtype),
                {exported.shape, rank}, device);
  if (exported.strides != nullptr) {
    const std::span strides(exported.strides, rank);
    // ranges::equal would call memcmp, which is slower for so few.
    const bool is_dense = std::ranges::mismatch(strides, tensor.strides()).in1 == strides.end();
    if (!is_dense) tensor = tensor.with_strides(strides);
  }
  return tensor;
}

Tensor tensor_in(nanobind::handle capsule) {
  const auto contents = [&](const char* name) {
    const bool is_named_so = PyCapsule_IsValid(capsule.ptr(), name) != 0;
    return is_named_so ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr;
  };
  if (const auto* managed = static_cast<const DLManagedTensor*>(contents("dltensor"))) {
    return tensor_of(managed->dl_tensor);
  }
  const auto* managed = static_cast<DLManagedTensorVersioned*>(contents("dltensor_versioned"));
  if (managed == nullptr || managed->version.major != DLPACK_MAJOR_VERSION) {
    throw Refusal{"has a __dlpack__ that gives no capsule of DLPack 0 or 1"};
  }
  // A write to a copy would be lost.
  constexpr std::uint64_t unwritable =
      DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  const Tensor tensor = tensor_of(managed->dl_tensor);
  return (managed->flags & unwritable) != 0 ? tensor.read_only() : tensor;
}

DLDevice to_dlpack(Device device) {
  return {device.kind == Device::Kind::cuda ? kDLCUDA : kDLCPU, device.index};
}

}  // namespace kiln::python
