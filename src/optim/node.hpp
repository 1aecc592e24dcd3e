// What a Rule or a Schedule refers to. Every node has been checked, and never changes.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/optim.hpp"
#include "src/optim/function.hpp"

namespace kiln::optim {

using NodePointer = std::shared_ptr<const Node>;

/// A schedule or a mask that the host works out for each call. `id` is the host's name for it.
struct Supplied {
  std::int64_t id = 0;
  bool operator==(const Supplied&) const = default;
};

/// A number that has no value until the call, such as one that JAX traces.
struct Deferred {
  std::int64_t id = 0;
  bool operator==(const Deferred&) const = default;
};

/// Which of a partition's rules a parameter takes. Muon also learns from it what its matrices are.
struct Label {
  std::int64_t branch = 0;
  std::vector<std::int64_t> reduction_axes{0}, output_axes{1};
  bool operator==(const Label&) const = default;
};

/// The node is a schedule.
using Setting = std::variant<double, bool, DType, std::vector<bool>, std::vector<double>,
                             std::vector<Label>, NodePointer, Supplied, Deferred>;
using Settings = std::map<std::string, Setting, std::less<>>;

struct Node {
  enum class Kind : std::uint8_t {
    schedule,
    /// A function of one element and its state.
    function,
    clip,
    chain,
    /// One rule for each label.
    partition,
    schedule_free,
    multi_steps,
    apply_if_finite,
  };

  Kind kind = Kind::function;
  std::string name;
  Settings settings;
  std::vector<NodePointer> inner;
  /// A function's, or the arguments of a schedule after its count.
  Function function;
  /// State that the settings make idle, which is then neither kept nor moved.
  std::string idle_state;
  /// A partition's. Without them, matrices take its second rule and all else its first.
  std::optional<Setting> labels;
  /// Adafactor factors a parameter that has two axes of this size.
  double least_factored = 0;
  /// Three for each of Muon's Newton-Schulz steps.
  std::vector<double> coefficients;

  /// Whether this node, or one inside it, is of that kind.
  [[nodiscard]] bool has(Kind wanted) const;
};

/// A rule or a schedule of the library, with all of its settings under optax's names. A dtype or a
/// mask may be left out. Throws ArgumentError.
NodePointer make_node(std::string_view name, Settings settings,
                      std::vector<NodePointer> inner = {});

NodePointer make_custom_node(std::string_view text, Settings settings);

/// The numbers that a setting may take. No range holds a NaN.
struct Range {
  std::string_view wording;
  double lowest = 0, highest = 0;
  bool is_whole = false;
};

Range range_of(const Node& node, std::string_view setting);

/// `subject` begins the ArgumentError for any other dtype.
void require_float(std::string_view subject, DType dtype);

/// Whether `state_dtype` asks for the codes of _state_codes.kiln.
inline bool is_code(std::optional<DType> dtype) { return dtype == DType::i8 || dtype == DType::u8; }

/// The way through the public classes for the rest of Kiln.
struct Access {
  static const NodePointer& of(const Rule& rule) { return rule.node_; }
  static Setting of(const Schedule& schedule) {
    return schedule.node_ ? Setting(schedule.node_) : Setting(schedule.constant_);
  }
  static Rule rule(NodePointer node) { return Rule(std::move(node)); }
  static Schedule schedule(NodePointer node) {
    Schedule result(0);
    result.node_ = std::move(node);
    return result;
  }
};

}  // namespace kiln::optim
