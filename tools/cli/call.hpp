// A kernel call as the command line and its files describe it. It holds no tensor's data, so it can
// be compiled without any, or placed in memory more than once.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/kiln.hpp"
#include "src/runtime/inspect.hpp"
#include "tools/cli/fill.hpp"
#include "tools/cli/safetensors.hpp"

namespace kiln::cli {

/// What `run`, `compile`, `bench` and `tune` all take.
struct CallRequest {
  std::string kernel;
  std::vector<std::string> arguments;
  std::string inputs;
  std::vector<std::string> excluded;
  std::uint64_t seed = 0;
};

using SharedReader = std::shared_ptr<const safetensors::Reader>;

struct Generated {
  Fill fill;
  std::uint64_t seed = 0;
};

struct Stored {
  SharedReader file;
  const safetensors::Entry* entry = nullptr;
};

struct Member {
  /// Its name in a list: the one it has in a file, or else its index.
  std::string name;
  runtime::TensorType type;
  std::variant<Generated, Stored> source;
  bool is_transposed = false;

  /// A description of it at `data`. Throws ArgumentError for a shape that no tensor can have.
  [[nodiscard]] Tensor tensor(void* data = nullptr, Device device = {}) const;
  [[nodiscard]] std::size_t byte_size() const;
};

/// One argument: numbers, or else tensors, or neither for "none".
struct Operand {
  runtime::ParameterInfo parameter;
  std::vector<Value> numbers;
  std::vector<Member> members;
  bool is_list = false;
  /// The model file that the members are all of, but for the excluded ones.
  SharedReader model;

  /// "p", or "p.NAME" in a list.
  [[nodiscard]] std::string name_of(const Member& member) const;
};

struct Call {
  Kernel kernel;
  std::vector<Operand> operands;
  /// The file of --inputs, if any.
  SharedReader inputs;

  [[nodiscard]] const Operand* find(std::string_view parameter) const;
  /// What the kernel reads plus what it writes, if it touches each element once.
  [[nodiscard]] std::uint64_t bytes_moved() const;
};

/// A library kernel's name, FILE.kiln or FILE.kiln:NAME.
Kernel open_kernel(const Runtime& runtime, std::string_view reference);

/// Reads only the headers of files. The kernel itself checks types and shapes, later.
Call describe_call(const Runtime& runtime, const CallRequest& request);

}  // namespace kiln::cli
