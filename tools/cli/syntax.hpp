// The right-hand side of a NAME=VALUE argument:
//
//   value   = "none" | FILE.safetensors | tensors [":" fill] | number {"," number}
//   tensors = tensor {"," tensor} | [dtype] "[" NAME "]"
//   tensor  = [dtype] "[" [size {"," size}] "]" ["x" count]
//   fill    = number [".." number]
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/argument.hpp"
#include "src/runtime/inspect.hpp"
#include "tools/cli/fill.hpp"

namespace kiln::cli::syntax {

struct Absent {};

struct Numbers {
  std::vector<Value> values;
};

/// What follows the shapes.
struct Contents {
  std::optional<Fill> fill;
  bool is_transposed = false;
};

struct Tensors {
  std::vector<runtime::TensorType> types;
  bool is_list = false;
  Contents contents;
};

/// Tensors with the shapes and names of another argument's.
struct Likeness {
  std::string original;
  std::optional<DType> dtype;
  Contents contents;
};

struct ModelFile {
  std::filesystem::path path;
};

using Expression = std::variant<Absent, Numbers, Tensors, Likeness, ModelFile>;

struct Assignment {
  std::string_view name;
  std::string_view value;
};

/// Splits NAME=VALUE, where NAME is an identifier.
std::optional<Assignment> split_assignment(std::string_view text);

/// Throws a UsageError that names the argument.
Expression parse(Assignment argument);

}  // namespace kiln::cli::syntax
