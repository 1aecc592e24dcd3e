// What a nesting of rules keeps and takes, and in which pass each of its sums is made.
//
// The names of state are a stored format. Each is its rule's name, with a number from that rule's
// second use on, then an underscore and optax's name for it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/optim/node.hpp"

namespace kiln::optim {

/// How a host wants to call the kernels.
struct Usage {
  /// Whether updates go to `update`, in the gradients' dtypes, and `p` is only read.
  bool gives_updates = false;
  /// Whether each pass is a kernel, so that the host can add up `totals1`, ... between them. Each
  /// member's part of a sum is multiplied by its `share`, which undoes replication.
  bool is_sharded = false;
  /// It adds the parameters `seed`, and for each member `tensor_id` and `offset`.
  bool rounds_stochastically = false;
  std::optional<DType> state_dtype;
};

struct State {
  std::string name;
  /// A 0-d tensor that all parameters share, or else a tensor shaped like each.
  bool is_scalar = false;
  /// Without one, it has its parameter's.
  std::optional<DType> dtype;
  double initial = 0;
  bool starts_as_parameter = false;
  /// Whether it holds a round's gradients. The round's first call overwrites it.
  bool is_accumulator = false;
};

/// A hyper-parameter. They are arguments, so their values are in no key.
struct Input {
  enum class Kind : std::uint8_t {
    number,
    /// A number that may differ between the members of a list.
    member_number,
    /// 1 or 0 for each member.
    mask,
    /// A 0-d f32 tensor, which the host works out from `counter`.
    schedule,
  };

  std::string name;
  Kind kind = Kind::number;
  /// Optax's name for it, or nothing for an argument of a schedule.
  std::string setting;
  Setting value;
  std::string counter;
};

/// One use of a node.
struct Part {
  const Node* node = nullptr;
  std::string id;
  /// The state that counts its steps, if it needs one.
  std::string counter;
  /// What the kernel calls a function by.
  std::string callee;
  /// For a rule that needs a sum over all elements: the pass that makes it, from 1, and its place
  /// among the sums of that pass.
  int pass = 0, place = 0;
  std::vector<Part> inner;

  [[nodiscard]] std::string name_of(std::string_view what) const {
    return id + "_" + std::string(what);
  }
};

/// The kernel's parameter for one of a part's settings.
std::string input_name(const Part& part, std::string_view setting);

struct Layout {
  Usage usage;
  Part root;
  std::vector<State> state;
  std::vector<Input> inputs;
  /// For each pass before the update, how many sums it makes.
  std::vector<int> sums;
  /// The users' functions, renamed so that they hide neither the library's nor each other.
  std::string definitions;
  bool reads_parameters = false;

  [[nodiscard]] const State* find_state(std::string_view name) const;
};

/// The result points into `rule`.
Layout lay_out(const Node& rule, const Usage& usage);

}  // namespace kiln::optim
