// The public C++ API behind one C function, so that Python can call kernels on torch's memory
// hundreds of times without starting a process for each. host.py is the other side.
#include <cstdint>
#include <deque>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/scalar.hpp"
#include "kiln/kiln.hpp"

namespace {

struct Item {
  const char* name;
  /// "flag", "integer", "real", or the dtype of a contiguous tensor.
  const char* kind;
  double number;
  void* data;
  std::int64_t size;
  bool is_on_gpu;
};

kiln::Runtime make_runtime(bool interpret) {
  kiln::Options options = kiln::Options::from_environment();
  options.cache_dir.clear();
  options.interpret = interpret;
  return kiln::Runtime(options);
}

kiln::Value value_of(const Item& item, std::deque<kiln::Tensor>& tensors) {
  const std::string_view kind = item.kind;
  if (kind == "flag") return item.number != 0;
  if (kind == "integer") return static_cast<std::int64_t>(item.number);
  if (kind == "real") return item.number;
  return tensors.emplace_back(item.data, kiln::ir::dtype_named(kind).value(),
                              std::span(&item.size, 1),
                              item.is_on_gpu ? kiln::Device::cuda() : kiln::Device::cpu());
}

}  // namespace

/// Returns null, or the message of the error.
extern "C" KILN_EXPORT const char* kiln_test_call(const char* kernel, bool interpret,
                                                  const Item* items, std::size_t count) {
  thread_local std::string message;
  try {
    static const kiln::Runtime compiler = make_runtime(false);
    static const kiln::Runtime interpreter = make_runtime(true);
    std::deque<kiln::Tensor> tensors;
    std::vector<kiln::Argument> arguments;
    for (const Item& item : std::span(items, count)) {
      arguments.emplace_back(item.name, value_of(item, tensors));
    }
    (interpret ? interpreter : compiler).kernel(kernel)(arguments);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
