// What a nesting of rules keeps and takes, and in which pass each of its sums is made.
//
// The names of state are a stored format. Each is its rule's name, with a number from that rule's
// second use on, then an underscore and optax's name for it.
#pragma once

#include <array>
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
  /// Whether each pass is a kernel, so that the host can add up `totals1`, ... and the
  /// layout's `partials` between them. Each member's part of a sum is multiplied by its `share`,
  /// which undoes replication.
  bool is_sharded = false;
  /// It adds the parameters `seed`, and for each member `tensor_id` and `offset`.
  bool rounds_stochastically = false;
  /// Whether some tensor is f64. All arithmetic then is, and so are the float scalars and totals.
  bool is_wide = false;
  /// Whether some state has 16 bits or 8. It is rounded by noise that its rule's count and each
  /// member's `offset` decide, so every rule with state then counts.
  bool has_narrow_state = false;
  /// Whether the host is torch. Its groups may change some settings, and its parameters may have
  /// no gradient. Those that a rule with MultiSteps is still given are marked `absent`.
  bool has_groups = false;
  /// Whether a group has raised a momentum that the rule gave as 0.
  bool keeps_idle_state = false;
  /// It adds the state `master`, which only 16-bit parameters have.
  bool has_master_weights = false;
  /// Whether some state has 8 bits. Each tensor that may be such is followed by its scales.
  bool has_coded_state = false;
};

/// The elements of 8-bit state that share a scale.
inline constexpr std::int64_t code_block = 256;

struct State {
  enum class Shape : std::uint8_t {
    /// A 0-d tensor that all parameters share.
    scalar,
    /// A 0-d tensor for each parameter.
    member_scalar,
    /// A tensor shaped like each parameter.
    tensor,
    /// A vector for each parameter, whose length member.hpp gives.
    vector,
  };

  enum class Role : std::uint8_t {
    plain,
    /// It starts as its parameter.
    weights,
    /// It holds squares, for which f16 has too little range.
    squares,
    /// It holds a round's gradients. The round's first call overwrites it.
    accumulator,
    /// It is only written, for the user to read.
    report,
    /// A count that only decides noise, so that a checkpoint may lack it.
    noise_count,
    /// How many steps of `counter` a member had no gradient for.
    missed_steps,
    /// Whether a member has had no gradient so far in this round.
    round_is_empty,
    /// What a 16-bit parameter lacks of its f32 master. See _step.kiln.
    master,
    /// Those of the codes in `counter`.
    scales,
    /// Adafactor's averages over each row, and over each column.
    row_squares,
    column_squares,
  };

  std::string name;
  Shape shape = Shape::tensor;
  Role role = Role::plain;
  /// The one that its rule names. Every scalar has one.
  std::optional<DType> dtype;
  /// Whether an f64 parameter overrides `dtype`.
  bool may_widen = false;
  /// Whether it is f32 by default for a bf16 parameter too.
  bool is_precise = false;
  /// Whether some parameters may lack it, and whether those are the ones that Adafactor factors.
  bool is_optional = false, is_unfactored = false;
  double initial = 0;
  std::string counter;

  /// Whether 8 bits will do for it.
  [[nodiscard]] bool may_be_coded() const {
    return shape == Shape::tensor && !dtype && (role == Role::plain || role == Role::squares);
  }
  /// Nothing, if such a parameter lacks this state. `option` is the host's `state_dtype`. Throws
  /// ArgumentError if that cannot hold it.
  [[nodiscard]] std::optional<DType> dtype_for(DType parameter, std::optional<DType> option) const;
};

/// A hyper-parameter. They are arguments, so their values are in no key.
struct Input {
  enum class Kind : std::uint8_t {
    number,
    /// A number that may differ between the members of a list.
    member_number,
    /// 1 or 0 for each member.
    mask,
    /// A 0-d float tensor, which the host works out from `counter`.
    schedule,
    /// A partition's, for each member. They go to `lay_out_member`, which gives the next two.
    labels,
    /// A whole number that a member's shape decides.
    extent,
    /// A bool that only the members of a partition's rule give.
    choice,
  };

  std::string name;
  Kind kind = Kind::number;
  /// Optax's name for it, or nothing for an argument of a schedule.
  std::string setting;
  Setting value;
  std::string counter;
  /// The entry of a group that gives its value, if one does, and the values that it may have. A
  /// key that is not in the layout's `group` is one that a group may add.
  std::string group_key;
  Range range;
  /// Whether it is that entry over the entry's first value, and multiplies a setting.
  bool is_scale = false;
};

/// An entry of torch's groups, such as "lr" or "betas[0]", with its first value.
struct GroupEntry {
  std::string key;
  double value = 0;
};

/// A sum that a rule needs.
struct Sum {
  Extent extent = Extent::list;
  /// The pass that makes it, from 1, and its place among that pass's sums over the whole list.
  int pass = 0, place = 0;
  /// What the kernel calls it.
  std::string name;
  /// Null for a norm or a check.
  const Function::Term* term = nullptr;

  /// Whether it comes from the sums of rows and of columns.
  [[nodiscard]] bool is_of_lines() const {
    return extent == Extent::row || extent == Extent::column || extent == Extent::factor;
  }
};

/// A vector for each member that a pass writes, and that all shards then add up.
struct Partial {
  std::string name;
  int pass = 0;
};

/// One use of a node.
struct Part {
  const Node* node = nullptr;
  std::string id;
  /// The state that counts its steps, if it needs one.
  std::string counter;
  /// What comes before the names of a user's functions in the kernel.
  std::string prefix;
  /// The input that its members give, if it is one of a partition's rules.
  std::string choice;
  /// A function's state that is neither kept nor moved.
  std::string idle_state;
  std::vector<Sum> sums;
  /// Its own state is that of the layout from the first index up to the second.
  std::size_t first_state = 0, end_state = 0;
  std::vector<Part> inner;

  [[nodiscard]] std::string name_of(std::string_view what) const {
    return id + "_" + std::string(what);
  }
  [[nodiscard]] bool has(Extent extent) const;
  /// Whether it takes each parameter as a batch of matrices.
  [[nodiscard]] bool has_matrices() const;
};

/// The inputs that say how, in the order of `matrices_of` in _matrices.kiln.
inline constexpr std::array<std::string_view, 5> matrix_extents{"items", "rows", "row_stride",
                                                                "columns", "column_stride"};

inline std::string matrix_input(const Part& part, std::string_view extent) {
  return part.name_of("matrix_" + std::string(extent));
}

/// The kernel's parameter for one of a part's settings.
std::string input_name(const Part& part, std::string_view setting);

/// The input that multiplies a part's setting or its "update", where there is one.
inline std::string scale_name(const Part& part, std::string_view what) {
  return part.name_of(what) + "_by_group";
}

struct Layout {
  Usage usage;
  Part root;
  std::vector<State> state;
  std::vector<Input> inputs;
  std::vector<GroupEntry> group;
  /// For each pass before the update, how many sums over the whole list it makes.
  std::vector<int> sums;
  std::vector<Partial> partials;
  /// The users' functions, renamed so that they hide neither the library's nor each other.
  std::string definitions;
  bool reads_parameters = false;
  /// Whether there is the input `size`, and whether any part has matrices.
  bool takes_size = false, has_matrices = false;

  [[nodiscard]] const State* find_state(std::string_view name) const;
  /// Whether the kernel takes `absent`.
  [[nodiscard]] bool has_absent_members() const {
    return usage.has_groups && root.node->has(Node::Kind::multi_steps);
  }
  [[nodiscard]] bool takes_offset() const {
    return usage.rounds_stochastically || usage.has_narrow_state ||
           (usage.is_sharded && has_matrices);
  }
  /// The type of arithmetic.
  [[nodiscard]] std::string_view element() const { return usage.is_wide ? "f64" : "f32"; }
};

/// The result points into `rule`.
Layout lay_out(const Node& rule, const Usage& usage);

}  // namespace kiln::optim
