#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <new>

#include "kiln/detail/text.hpp"
#include "kiln/kiln.h"
#include "kiln/kiln.hpp"
#include "src/runtime/inspect.hpp"
#include "src/runtime/options.hpp"

struct kiln_options {
  kiln::Options value;
};

struct kiln_runtime {
  kiln::Runtime value;
};

struct kiln_kernel {
  kiln::Kernel value;
  std::string signature = value.signature();
};

struct kiln_call {
  kiln::Kernel kernel;
  /// These three have a place for each parameter.
  std::vector<std::string> names;
  std::vector<kiln::Argument> arguments;
  std::vector<std::vector<kiln::Tensor>> tensors;
  /// Where a list is put together, so that a bad member leaves the argument as it was.
  std::vector<kiln::Tensor> spare;
  kiln::CallOptions options;
};

namespace kiln::c_api {
namespace {

static_assert(sizeof(kiln_tensor) == 48 && offsetof(kiln_tensor, flags) == 40);
static_assert(KILN_F8E5M2 - KILN_BOOL == static_cast<int>(DType::f8e5m2));

thread_local std::string message_text;
thread_local const char* message = "";

kiln_status fail(kiln_status status, const char* what) noexcept {
  try {
    message = message_text.assign(what).c_str();
  } catch (const std::bad_alloc&) {
    message = "out of memory";
  }
  return status;
}

template <typename Action>
kiln_status guarded(const Action& action) {
  try {
    action();
    return KILN_OK;
  } catch (const ArgumentError& error) {
    return fail(KILN_ARGUMENT_ERROR, error.what());
  } catch (const CompileError& error) {
    return fail(KILN_COMPILE_ERROR, error.what());
  } catch (const DeviceError& error) {
    return fail(KILN_DEVICE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return fail(KILN_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(KILN_ERROR, error.what());
  } catch (const abi::__forced_unwind&) {
    // This is pthread_cancel at work, and stopping it would abort the host.
    throw;
  } catch (...) {
    return fail(KILN_ERROR, "the message handler threw an exception");
  }
}

template <typename Pointer>
Pointer need(Pointer pointer, std::string_view name) {
  if (pointer == nullptr) throw ArgumentError(fmt::format("'{}' must not be NULL", name));
  return pointer;
}

template <typename Handle, typename Make>
kiln_status create(Handle** result, const Make& make) {
  return guarded([&] {
    if (result == nullptr) throw ArgumentError("the place for the new handle must not be NULL");
    *result = nullptr;
    *result = new Handle{make()};
  });
}

std::string_view or_empty(const char* text) { return text != nullptr ? text : ""; }

Tensor tensor_of(const kiln_tensor& given) {
  if (given.dtype < KILN_BOOL || given.dtype > KILN_F8E5M2) {
    throw ArgumentError(fmt::format("{} is no dtype such as KILN_F32", given.dtype));
  }
  if (given.device != KILN_CPU && given.device != KILN_CUDA) {
    throw ArgumentError(fmt::format("the device {} is not KILN_CPU or KILN_CUDA", given.device));
  }
  if (given.flags > KILN_READ_ONLY) throw ArgumentError("the flags are not 0 or KILN_READ_ONLY");
  const auto rank = static_cast<std::size_t>(given.rank);
  if (rank > Tensor::max_rank) {
    throw ArgumentError(
        fmt::format("the rank {} is not from 0 to {}", given.rank, Tensor::max_rank));
  }
  if (rank > 0) need(given.shape, "shape");
  Tensor tensor(given.data, static_cast<DType>(given.dtype - KILN_BOOL),
                std::span(given.shape, rank),
                given.device == KILN_CUDA ? Device::cuda(given.device_index) : Device::cpu());
  if (given.strides != nullptr) tensor = tensor.with_strides(std::span(given.strides, rank));
  return given.flags == KILN_READ_ONLY ? tensor.read_only() : tensor;
}

std::size_t place_of(const kiln_call* call, const char* name) {
  const std::vector<std::string>& names = need(call, "call")->names;
  const auto found = std::ranges::find(names, std::string_view(need(name, "name")));
  if (found != names.end()) return found - names.begin();
  throw ArgumentError(fmt::format("{} has no parameter '{}'{}", call->kernel.name(),
                                  detail::printable(name), detail::suggestion(name, names)));
}

kiln_status set_scalar(kiln_call* call, const char* name, Value value) {
  return guarded([&] {
    const std::size_t place = place_of(call, name);
    call->arguments[place].value = value;
  });
}

kiln_status set_tensors(kiln_call* call, const char* name, const kiln_tensor* given,
                        std::size_t count, bool is_list) {
  return guarded([&] {
    const std::size_t place = place_of(call, name);
    call->spare.clear();
    try {
      for (std::size_t i = 0; i < count; ++i)
        call->spare.push_back(tensor_of(need(given, "tensor")[i]));
    } catch (const ArgumentError& error) {
      throw ArgumentError(fmt::format("{}: argument '{}{}': {}", call->kernel.name(), name,
                                      is_list ? fmt::format("[{}]", call->spare.size()) : "",
                                      error.what()));
    }
    const std::vector<Tensor>& kept = call->tensors[place] = call->spare;
    call->arguments[place].value = is_list ? Value(kept) : Value(kept.front());
  });
}

}  // namespace

extern "C" {
#pragma GCC visibility push(default)

const char* kiln_version() { return KILN_VERSION; }

const char* kiln_error_message() { return message; }

kiln_status kiln_options_create(int use_environment, kiln_options** options) {
  return create(options,
                [&] { return use_environment != 0 ? Options::from_environment() : Options(); });
}

kiln_status kiln_options_set(kiln_options* options, const char* name, const char* value) {
  return guarded([&] {
    runtime::set_option(need(options, "options")->value, need(name, "name"), need(value, "value"));
  });
}

kiln_status kiln_options_add_bundle(kiln_options* options, const void* bytes, size_t size) {
  return guarded([&] {
    need(options, "options")
        ->value.bundles_in_memory.emplace_back(static_cast<const std::byte*>(need(bytes, "bytes")),
                                               size);
  });
}

kiln_status kiln_options_set_message_handler(kiln_options* options,
                                             void (*handler)(const char* line, void* context),
                                             void* context) {
  return guarded([&] {
    auto& on_message = need(options, "options")->value.on_message = nullptr;
    if (handler == nullptr) return;
    on_message = [=](std::string_view line) { handler(std::string(line).c_str(), context); };
  });
}

void kiln_options_destroy(kiln_options* options) { delete options; }

kiln_status kiln_runtime_create(const kiln_options* options, kiln_runtime** runtime) {
  return create(runtime, [&] { return options != nullptr ? Runtime(options->value) : Runtime(); });
}

kiln_status kiln_runtime_stat(const kiln_runtime* runtime, const char* name, uint64_t* count) {
  return guarded([&] {
    const Stats stats = need(runtime, "runtime")->value.stats();
    for (const auto& [known, value] :
         {std::pair<std::string_view, std::uint64_t>{"compiles", stats.compiles},
          {"disk_hits", stats.disk_hits},
          {"launches", stats.launches}}) {
      if (known != need(name, "name")) continue;
      *need(count, "count") = value;
      return;
    }
    throw ArgumentError(
        fmt::format("'{}' is not compiles, disk_hits or launches", detail::printable(name)));
  });
}

kiln_status kiln_runtime_check(const kiln_runtime* runtime) {
  return guarded([&] { need(runtime, "runtime")->value.check(); });
}

void kiln_runtime_destroy(kiln_runtime* runtime) { delete runtime; }

kiln_status kiln_kernel_get(const kiln_runtime* runtime, const char* name, kiln_kernel** kernel) {
  return create(kernel, [&] { return need(runtime, "runtime")->value.kernel(need(name, "name")); });
}

kiln_status kiln_kernel_load(const kiln_runtime* runtime, const char* path, const char* name,
                             kiln_kernel** kernel) {
  return create(kernel, [&] {
    return need(runtime, "runtime")->value.load(need(path, "path"), or_empty(name));
  });
}

kiln_status kiln_kernel_parse(const kiln_runtime* runtime, const char* text, const char* name,
                              kiln_kernel** kernel) {
  return create(kernel, [&] {
    return need(runtime, "runtime")->value.parse(need(text, "text"), or_empty(name));
  });
}

kiln_status kiln_kernel_signature(const kiln_kernel* kernel, const char** signature) {
  return guarded(
      [&] { *need(signature, "signature") = need(kernel, "kernel")->signature.c_str(); });
}

void kiln_kernel_destroy(kiln_kernel* kernel) { delete kernel; }

kiln_status kiln_call_create(const kiln_kernel* kernel, kiln_call** call) {
  return create(call, [&] {
    kiln_call made{need(kernel, "kernel")->value};
    for (const auto& parameter : runtime::parameters_of(made.kernel))
      made.names.push_back(parameter.name);
    made.arguments.resize(made.names.size(), Argument(std::nullopt));
    made.tensors.resize(made.names.size());
    return made;
  });
}

kiln_status kiln_call_set_tensor(kiln_call* call, const char* name, const kiln_tensor* tensor) {
  return set_tensors(call, name, tensor, 1, false);
}

kiln_status kiln_call_set_list(kiln_call* call, const char* name, const kiln_tensor* tensors,
                               size_t count) {
  return set_tensors(call, name, tensors, count, true);
}

kiln_status kiln_call_set_float(kiln_call* call, const char* name, double value) {
  return set_scalar(call, name, value);
}

kiln_status kiln_call_set_int(kiln_call* call, const char* name, int64_t value) {
  return set_scalar(call, name, value);
}

kiln_status kiln_call_set_uint(kiln_call* call, const char* name, uint64_t value) {
  return set_scalar(call, name, value);
}

kiln_status kiln_call_unset(kiln_call* call, const char* name) {
  return set_scalar(call, name, std::nullopt);
}

kiln_status kiln_call_set_workspace(kiln_call* call, void* workspace, size_t size) {
  return guarded(
      [&] { need(call, "call")->options = {.workspace = workspace, .workspace_size = size}; });
}

kiln_status kiln_call_prepare(kiln_call* call, size_t* workspace_size) {
  return guarded([&] {
    const std::size_t size = need(call, "call")->kernel.workspace_size(call->arguments);
    if (workspace_size != nullptr) *workspace_size = size;
  });
}

kiln_status kiln_call_run(kiln_call* call, void* stream) {
  return guarded([&] {
    need(call, "call")->options.stream = stream;
    call->kernel(call->arguments, call->options);
  });
}

void kiln_call_destroy(kiln_call* call) { delete call; }

#pragma GCC visibility pop
}  // extern "C"
}  // namespace kiln::c_api
