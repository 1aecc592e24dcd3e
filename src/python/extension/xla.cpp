// This uses XLA's C interface, and only what its version 0.1 had. The C++ wrapper would declare
// the version that Kiln was built with, which an older JAX refuses.
#include "src/python/extension/xla.hpp"

#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

namespace kiln::python {
namespace {

std::atomic<const Runtime*> xla_runtime;

/// XLA's threads hold no GIL, and may outlive static destructors.
const Kernel& kernel_for(std::string_view text) {
  static auto& mutex = *new std::mutex;
  static auto& kernels = *new std::map<std::string, Kernel, std::less<>>;
  const std::lock_guard lock(mutex);
  const auto known = kernels.find(text);
  if (known != kernels.end()) return known->second;
  return kernels.emplace(text, xla_runtime.load()->parse(text)).first->second;
}

const void* attribute(const XLA_FFI_Attrs& attributes, std::string_view name) {
  for (std::int64_t i = 0; i < attributes.size; ++i) {
    if (name == std::string_view(attributes.names[i]->ptr, attributes.names[i]->len))
      return attributes.attrs[i];
  }
  throw ArgumentError("a call from XLA lacks the attribute '" + std::string(name) + "'");
}

template <typename T>
std::span<const T> array_attribute(const XLA_FFI_Attrs& attributes, std::string_view name) {
  const auto* array = static_cast<const XLA_FFI_Array*>(attribute(attributes, name));
  return {static_cast<const T*>(array->data), array->size};
}

DType dtype_from_xla(XLA_FFI_DataType dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_PRED: return DType::boolean;
    case XLA_FFI_DataType_S32: return DType::i32;
    case XLA_FFI_DataType_F64: return DType::f64;
    case XLA_FFI_DataType_F16: return DType::f16;
    case XLA_FFI_DataType_BF16: return DType::bf16;
    case XLA_FFI_DataType_F32: return DType::f32;
    default: throw ArgumentError("a call from XLA has an array of a dtype that no rule takes");
  }
}

template <typename T>
T take_first(std::span<T>& rest) {
  if (rest.empty()) throw ArgumentError("a call from XLA has too few values for its kernel");
  return std::exchange(rest, rest.subspan(1)).front();
}

class XlaCall {
 public:
  XlaCall(const XLA_FFI_CallFrame& frame, Device device)
      : device_(device),
        operands_(frame.args.args, frame.args.size),
        results_(frame.rets.rets, frame.rets.size),
        numbers_(array_attribute<double>(frame.attrs, "numbers")) {
    auto sources = array_attribute<std::int64_t>(frame.attrs, "sources");
    while (!sources.empty()) {
      const auto source = static_cast<XlaSource>(take_first(sources));
      const std::int64_t length = take_first(sources);
      std::vector<Value>& list = lists_.emplace_back();
      for (std::int64_t i = 0; i < length; ++i) list.push_back(next(source));
      arguments_.emplace_back(length < 0 ? next(source) : Value(list));
    }
  }

  [[nodiscard]] Kernel::Arguments arguments() const { return arguments_; }

 private:
  Value next(XlaSource source) {
    if (source == XlaSource::absent) return {};
    if (source == XlaSource::number) return take_first(numbers_);
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(
        take_first(source == XlaSource::operand ? operands_ : results_));
    return tensors_.emplace_back(buffer->data, dtype_from_xla(buffer->dtype),
                                 std::span<const std::int64_t>(buffer->dims, buffer->rank),
                                 device_);
  }

  Device device_;
  std::span<void*> operands_, results_;
  std::span<const double> numbers_;
  std::deque<Tensor> tensors_;
  std::deque<std::vector<Value>> lists_;
  std::vector<Argument> arguments_;
};

/// XLA first calls a handler to ask what it is.
bool answers_inquiry(const XLA_FFI_CallFrame& frame) {
  if (frame.extension_start == nullptr || frame.extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  const int theirs = frame.api != nullptr ? frame.api->api_version.minor_version : 1;
  XLA_FFI_Metadata& metadata =
      *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          std::min(theirs, XLA_FFI_API_MINOR)};
  metadata.traits = 0;
  return true;
}

template <bool is_for_gpu>
XLA_FFI_Error* handle_xla_call(XLA_FFI_CallFrame* frame) noexcept {
  if (answers_inquiry(*frame)) return nullptr;
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
  XLA_FFI_DeviceOrdinal_Get_Args ordinal{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                         frame->ctx};
  if constexpr (is_for_gpu) {
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream)) return error;
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&ordinal)) return error;
  }
  try {
    const auto* text = static_cast<const XLA_FFI_ByteSpan*>(attribute(frame->attrs, "text"));
    const XlaCall call(*frame, is_for_gpu ? Device::cuda(ordinal.device_ordinal) : Device::cpu());
    kernel_for({text->ptr, text->len})(call.arguments(), {.stream = stream.stream});
    return nullptr;
  } catch (const std::exception& failure) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, failure.what(),
                                    XLA_FFI_Error_Code_FAILED_PRECONDITION};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}

}  // namespace

nanobind::capsule xla_handler(const Runtime& runtime, bool is_for_gpu) {
  xla_runtime = &runtime;
  XLA_FFI_Handler* const handler = is_for_gpu ? handle_xla_call<true> : handle_xla_call<false>;
  return nanobind::steal<nanobind::capsule>(
      PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr));
}

}  // namespace kiln::python
