// Writes operations as the statements of one thread, and keeps the C++ text of every value.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/kernel.hpp"
#include "ir/names.hpp"
#include "ir/program.hpp"
#include "kiln/detail/code_writer.hpp"

namespace kiln::codegen::cuda {

/// A longer expression gets a name of its own.
inline constexpr std::size_t longest_inlined = 60;

/// The casts that a GPU does two at a time, and which are therefore printed for whole arrays.
bool widens_quarter(const ir::Kernel& kernel, const ir::Op& op);
bool rounds_to_quarter(const ir::Kernel& kernel, const ir::Op& op);

class Statements {
 public:
  Statements(const ir::Kernel& kernel, const ir::Stage& stage, detail::CodeWriter& out);

  /// Each name ends in an underscore and perhaps a number, as no name of C++ or CUDA does.
  const std::string& name(ir::Value value) { return names_[value]; }
  std::string fresh_name(const std::string& base) { return names_.fresh(base + "_"); }
  /// A new name, for a copy of the value.
  std::string name_like(ir::Value value);
  [[nodiscard]] std::string_view type(ir::Value value) const {
    return name_of(kernel_.dtype(value));
  }

  /// An expression for the value. For an array it is the element at `lane`.
  std::string text(ir::Value value);
  void bind(ir::Value value, std::string text) { texts_[value] = std::move(text); }
  /// Declares a variable, or an array if `lanes` is not 0, which the value's definition will fill.
  void declare(ir::Value value, int lanes = 0);
  [[nodiscard]] bool is_array(ir::Value value) const { return arrays_.contains(value); }

  /// From now on the read that gives `value` takes it from that table, at `index`.
  void read_from_table(ir::Value value, std::string table, ir::Value index) {
    tables_[value] = {std::move(table), index};
  }

  void emit(const ir::Op& op);
  void emit(const ir::Block& block);
  /// Ties the next line of code to its line of kernel text.
  void mark(ir::Location location);

  /// How a branch or a loop treats its blocks and the values that they pass on.
  struct Style {
    std::function<void(const ir::Block&)> emit_block;
    /// The size of the array that holds a value, or 0 for a variable.
    std::function<int(ir::Value)> lanes_of;
  };
  void emit_control(const ir::Op& op, const Style& style);

 private:
  void define(const ir::Op& op, const std::string& expression);
  void update(const ir::Op& write, std::span<const std::string> operands);
  void check(const ir::Op& require, std::span<const std::string> operands);
  void assign(std::span<const ir::Value> targets, std::span<const ir::Value> sources,
              const Style& style);
  void copy(const std::string& target, const std::string& source, int lanes);

  const ir::Kernel& kernel_;
  const ir::Stage& stage_;
  detail::CodeWriter& out_;
  ir::Names names_;
  std::unordered_map<ir::Value, std::string> texts_;
  std::unordered_map<ir::Value, std::pair<std::string, ir::Value>> tables_;
  std::unordered_set<ir::Value> declared_, arrays_;
  /// Unnamed values that only the next few operations of their block use, once.
  std::unordered_set<ir::Value> inlined_;
  const ir::SourceFile* file_ = nullptr;
};

}  // namespace kiln::codegen::cuda
