// This uses XLA's C interface, and only what its version 0.1 had. The C++ wrapper would declare
// the version that Kiln was built with, which an older JAX refuses.
#include "src/python/extension/xla.hpp"

#include <cxxabi.h>
#include <fmt/format.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>
#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "src/kernels/library.hpp"
#include "src/runtime/choose_kernel.hpp"
#include "src/runtime/cpu/float_environment.hpp"
#include "src/runtime/deploy/format_1.hpp"
#include "src/runtime/deploy/manifest_line.hpp"
#include "src/runtime/loaded_kernel.hpp"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using runtime::deploy::KernelText;

const Runtime& (*settle_runtime)() = nullptr;

/// Takes the GIL, but only the first time that a function comes from another process.
const Runtime& runtime_for_xla() {
  static std::atomic<const Runtime*> settled;
  if (const Runtime* known = settled) return *known;
  if (Py_IsInitialized() == 0) throw Error("XLA has called a kernel after Python's exit");
  try {
    const nb::gil_scoped_acquire acquired;
    return *(settled = &settle_runtime());
  } catch (const abi::__forced_unwind&) {
    // See gil.hpp.
    for (;;) pause();
  }
}

/// By the value of their attribute. XLA's threads hold no GIL, and may outlive static destructors.
class XlaKernels {
 public:
  static XlaKernels& get() {
    static XlaKernels& instance = *new XlaKernels;
    return instance;
  }

  const Kernel* find(std::string_view attribute) {
    const std::lock_guard lock(mutex_);
    const auto known = kernels_.find(attribute);
    return known != kernels_.end() ? &known->second : nullptr;
  }

  const Kernel& add(std::string_view attribute, const Kernel& kernel) {
    const std::lock_guard lock(mutex_);
    return kernels_.emplace(attribute, kernel).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Kernel, std::less<>> kernels_;
};

/// This process's calls then use `kernel` itself, with the binaries that it has loaded.
std::string attribute_for(const Kernel& kernel) {
  const KernelText text = KernelText::of(runtime::Access::of(kernel).ir(), kernels::module_text);
  std::string attribute = text.name;
  for (const std::string& file : text.files) attribute += ' ' + runtime::deploy::quoted_word(file);
  XlaKernels::get().add(attribute, kernel);
  return attribute;
}

Kernel parse_attribute(std::string_view attribute, bool is_format_1) {
  const Runtime& runtime = runtime_for_xla();
  const std::vector<std::string> words = is_format_1
                                             ? std::vector<std::string>{"", std::string(attribute)}
                                             : runtime::deploy::split_words(attribute);
  if (words.size() < 2) return runtime.kernel(attribute);
  const runtime::cpu::FloatEnvironment ieee;
  KernelText text{words[0], {words.begin() + 1, words.end()}};
  if (is_format_1) text = runtime::deploy::from_format_1(std::move(text));
  return runtime::Access::wrap(runtime, runtime::choose_kernel(text.parse(kernels::module_text),
                                                               text.name, "a call from XLA"));
}

const void* find_attribute(const XLA_FFI_Attrs& attributes, std::string_view name) {
  for (std::int64_t i = 0; i < attributes.size; ++i) {
    if (name == std::string_view(attributes.names[i]->ptr, attributes.names[i]->len))
      return attributes.attrs[i];
  }
  return nullptr;
}

template <typename T>
const T& attribute(const XLA_FFI_Attrs& attributes, std::string_view name) {
  if (const void* found = find_attribute(attributes, name)) return *static_cast<const T*>(found);
  throw ArgumentError(fmt::format("a call from XLA lacks the attribute '{}'", name));
}

template <typename T>
std::span<const T> array_attribute(const XLA_FFI_Attrs& attributes, std::string_view name) {
  const auto& array = attribute<XLA_FFI_Array>(attributes, name);
  return {static_cast<const T*>(array.data), array.size};
}

const Kernel& kernel_in(const XLA_FFI_Attrs& attributes) {
  const bool is_format_1 = find_attribute(attributes, "text") != nullptr;
  const auto& bytes = attribute<XLA_FFI_ByteSpan>(attributes, is_format_1 ? "text" : "kernel");
  const std::string_view text(bytes.ptr, bytes.len);
  const Kernel* known = XlaKernels::get().find(text);
  return known != nullptr ? *known
                          : XlaKernels::get().add(text, parse_attribute(text, is_format_1));
}

/// In the order of DType.
constexpr std::array xla_dtypes{
    XLA_FFI_DataType_PRED, XLA_FFI_DataType_S8,       XLA_FFI_DataType_S16,   XLA_FFI_DataType_S32,
    XLA_FFI_DataType_S64,  XLA_FFI_DataType_U8,       XLA_FFI_DataType_U16,   XLA_FFI_DataType_U32,
    XLA_FFI_DataType_U64,  XLA_FFI_DataType_F16,      XLA_FFI_DataType_BF16,  XLA_FFI_DataType_F32,
    XLA_FFI_DataType_F64,  XLA_FFI_DataType_F8E4M3FN, XLA_FFI_DataType_F8E5M2};
static_assert(xla_dtypes.size() == detail::dtype_table.size());

template <typename Table, typename Entry>
DType dtype_at(const Table& table, Entry entry) {
  if (entry == table.end()) throw ArgumentError("an array has a dtype that no kernel takes");
  return static_cast<DType>(entry - table.begin());
}

std::vector<Tensor> tensors_from_xla(std::span<void*> buffers, Device device) {
  std::vector<Tensor> tensors;
  tensors.reserve(buffers.size());
  for (const void* opaque : buffers) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(opaque);
    tensors.emplace_back(buffer.data,
                         dtype_at(xla_dtypes, std::ranges::find(xla_dtypes, buffer.dtype)),
                         std::span<const std::int64_t>(buffer.dims, buffer.rank), device);
  }
  return tensors;
}

template <typename T>
T& take_first(std::span<T>& rest) {
  if (rest.empty()) throw ArgumentError("a call from XLA has too few values for its kernel");
  return std::exchange(rest, rest.subspan(1)).front();
}

Tensor transposed(const Tensor& tensor, std::size_t axis) {
  if (tensor.rank() < 2 || axis > tensor.rank() - 2)
    throw ArgumentError("a call from XLA swaps an axis that its array lacks");
  std::array<std::int64_t, Tensor::max_rank> shape{}, strides{};
  std::ranges::copy(tensor.shape(), shape.begin());
  std::ranges::copy(tensor.strides(), strides.begin());
  std::swap(shape[axis], shape[axis + 1]);
  std::swap(strides[axis], strides[axis + 1]);
  return Tensor(tensor.data(), tensor.dtype(), std::span(shape).first(tensor.rank()),
                tensor.device())
      .with_strides(std::span(strides).first(tensor.rank()));
}

Tensor joined_words(const Tensor& words) {
  if (words.dtype() != DType::u32 || words.size() != 2)
    throw ArgumentError("a call from XLA joins what is not two words");
  return {words.data(), DType::i64, {1}, words.device()};
}

/// A kernel's arguments, which borrow from the parts of a call.
class XlaArguments {
 public:
  struct Parts {
    std::span<const std::int64_t> sources;
    std::span<const double> numbers;
    std::span<const Tensor> operands, results;
  };

  explicit XlaArguments(const Parts& parts) : rest_(parts) {
    while (!rest_.sources.empty()) arguments_.emplace_back(next_value());
  }

  [[nodiscard]] Kernel::Arguments get() const { return arguments_; }

 private:
  Value next_value() {
    const auto source = static_cast<XlaSource>(take_first(rest_.sources));
    const std::int64_t n = take_first(rest_.sources);
    switch (source) {
      case XlaSource::absent:
      case XlaSource::operand:
      case XlaSource::result:
      case XlaSource::number:
        return n < 0 ? take(source) : list_of(n, [&] { return take(source); });
      case XlaSource::boolean: return n != 0;
      case XlaSource::signed_integer: return n;
      case XlaSource::unsigned_integer: return static_cast<std::uint64_t>(n);
      case XlaSource::list: return list_of(n, [&] { return next_value(); });
      case XlaSource::transposed: return views_.emplace_back(transposed(next_tensor(), n));
      case XlaSource::joined_words: return views_.emplace_back(joined_words(next_tensor()));
    }
    throw ArgumentError("a call from XLA needs a later release of Kiln");
  }

  const Tensor& next_tensor() {
    const Value value = next_value();
    if (const auto* tensor = std::get_if<const Tensor*>(&detail::variant_of(value)))
      return **tensor;
    throw ArgumentError("a call from XLA takes a view of what is no array");
  }

  Value take(XlaSource source) {
    if (source == XlaSource::absent) return {};
    if (source == XlaSource::number) return take_first(rest_.numbers);
    return take_first(source == XlaSource::operand ? rest_.operands : rest_.results);
  }

  template <typename Next>
  Value list_of(std::int64_t length, const Next& next) {
    std::vector<Value>& list = lists_.emplace_back();
    for (std::int64_t i = 0; i < length; ++i) list.push_back(next());
    return list;
  }

  Parts rest_;
  std::deque<Tensor> views_;
  std::deque<std::vector<Value>> lists_;
  std::vector<Argument> arguments_;
};

/// Each is a dtype's name in the kernel language, and a shape.
using ArrayTypes = std::vector<std::pair<std::string, std::vector<std::int64_t>>>;

/// Throws what the signature has against a call, while JAX traces it. The arrays count as being on
/// a GPU, whose rules for scalars are the stricter, so that a program means the same everywhere.
void check_xla_call(const Kernel& kernel, const std::vector<std::int64_t>& sources,
                    const std::vector<double>& numbers, const ArrayTypes& operand_types,
                    const ArrayTypes& result_types) {
  const auto without_data = [](const ArrayTypes& types) {
    const auto& table = detail::dtype_table;
    std::vector<Tensor> tensors;
    for (const auto& [name, shape] : types) {
      const DType dtype = dtype_at(table, std::ranges::find(table, name, &detail::DTypeInfo::name));
      tensors.emplace_back(nullptr, dtype, shape, Device::cuda());
    }
    return tensors;
  };
  std::vector<Tensor> operands = without_data(operand_types), results = without_data(result_types);
  const XlaArguments arguments({sources, numbers, operands, results});
  const runtime::cpu::FloatEnvironment ieee;
  signature::Call call;
  runtime::Access::of(kernel).signature().bind(arguments.get(), signature::Purpose::describe, call);
}

/// An error of XLA's own, on its way back there.
struct XlaFailure {
  XLA_FFI_Error* error;
};

/// GPU memory for one call, from XLA's allocator, which reuses it in stream order. XLA holds most
/// of the GPU's memory from the start, and Kiln's pool would give large blocks back at each wait.
class XlaWorkspace {
 public:
  explicit XlaWorkspace(const XLA_FFI_CallFrame& frame)
      : api_(*frame.api),
        block_{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr, frame.ctx, 0, 16, nullptr} {
  }
  XlaWorkspace(const XlaWorkspace&) = delete;
  XlaWorkspace& operator=(const XlaWorkspace&) = delete;

  ~XlaWorkspace() {
    if (block_.data == nullptr) return;
    XLA_FFI_DeviceMemory_Free_Args block{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr,
                                         block_.ctx, block_.size, block_.data};
    XLA_FFI_Error_Destroy_Args failure{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr,
                                       api_.XLA_FFI_DeviceMemory_Free(&block)};
    if (failure.error != nullptr) api_.XLA_FFI_Error_Destroy(&failure);
  }

  /// Call it once at most.
  void* allocate(std::size_t bytes) {
    block_.size = bytes;
    if (XLA_FFI_Error* error = api_.XLA_FFI_DeviceMemory_Allocate(&block_)) throw XlaFailure{error};
    return block_.data;
  }

 private:
  const XLA_FFI_Api& api_;
  XLA_FFI_DeviceMemory_Allocate_Args block_;
};

void run_xla_call(const XLA_FFI_CallFrame& frame, Device device, void* stream) {
  std::vector<Tensor> operands =
      tensors_from_xla(std::span(frame.args.args, frame.args.size), device);
  std::vector<Tensor> results =
      tensors_from_xla(std::span(frame.rets.rets, frame.rets.size), device);
  const XlaArguments arguments({array_attribute<std::int64_t>(frame.attrs, "sources"),
                                array_attribute<double>(frame.attrs, "numbers"), operands,
                                results});
  runtime::LoadedKernel& kernel = runtime::Access::of(kernel_in(frame.attrs));
  if (device == Device::cpu()) return kernel.run(arguments.get(), {});
  XlaWorkspace workspace(frame);
  kernel.run(arguments.get(), {stream},
             [&](std::size_t bytes) { return workspace.allocate(bytes); });
}

/// XLA first calls a handler to ask what it is.
bool answers_inquiry(const XLA_FFI_CallFrame& frame) {
  if (frame.extension_start == nullptr || frame.extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  const int theirs = frame.api != nullptr ? frame.api->api_version.minor_version : 1;
  XLA_FFI_Metadata& metadata =
      *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          std::min(theirs, XLA_FFI_API_MINOR)};
  // Not fit for a command buffer, whose replays would use workspace that has been given back.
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
    run_xla_call(*frame, is_for_gpu ? Device::cuda(ordinal.device_ordinal) : Device::cpu(),
                 stream.stream);
    return nullptr;
  } catch (const XlaFailure& failure) {
    return failure.error;
  } catch (const std::exception& failure) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, failure.what(),
                                    XLA_FFI_Error_Code_FAILED_PRECONDITION};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}

nb::capsule xla_handler(bool is_for_gpu) {
  XLA_FFI_Handler* const handle = is_for_gpu ? handle_xla_call<true> : handle_xla_call<false>;
  return nb::steal<nb::capsule>(PyCapsule_New(reinterpret_cast<void*>(handle), nullptr, nullptr));
}

}  // namespace

void define_xla(nb::module_& core, const Runtime& (*runtime)()) {
  settle_runtime = runtime;
  core.def("xla_handler", xla_handler);
  core.def("xla_attribute", attribute_for);
  core.def("xla_check", check_xla_call);
}

}  // namespace kiln::python
