// The work of one Signature::bind. signature.cpp has the checks, and refusals.cpp their words.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "ir/limits.hpp"
#include "src/signature/signature.hpp"

namespace kiln::signature {

class Signature::Binder {
 public:
  // `given_` says which of `values_` have been set.
  Binder(const Signature& signature, Purpose purpose, Call& call)
      : signature_(signature), rules_(signature.rules_), purpose_(purpose), call_(call) {}

  [[gnu::always_inline]] inline void bind(std::span<const Argument> arguments);

 private:
  /// Bit i stands for parameter i, or for type variable i.
  using Set = std::uint64_t;
  static_assert(ir::limits::parameters <= 64);
  static Set only(std::size_t index) { return Set{1} << index; }
  static bool has(Set set, std::size_t index) { return (set >> index & 1) != 0; }

  // Every call takes these steps. Each has one caller, and costs less than calling it would.
  [[gnu::always_inline]] inline void match_names(std::span<const Argument> arguments);
  [[gnu::always_inline]] inline void bind_member();
  [[gnu::always_inline]] inline void bind_tensor(std::size_t parameter, const Rule& rule,
                                                 const Value& value);
  [[gnu::always_inline]] inline void bind_memory(std::size_t parameter, const Rule& rule,
                                                 const Tensor& tensor);
  [[gnu::always_inline]] inline void join_group();
  [[gnu::always_inline]] inline void check_overlaps();

  [[nodiscard]] std::size_t find_name(std::string_view name) const;
  [[nodiscard]] std::size_t count_members() const;
  /// The 0-d tensor on the GPU that `value` must be, since it is no host scalar.
  const Tensor& require_device_scalar(std::size_t parameter, const Value& value) const;
  void bind_device_scalar(std::size_t parameter, const Value& value);
  void bind_axes(std::size_t parameter, const Tensor& given);
  /// Binds, in its place, a view that has the optional axes which it lacks.
  const Tensor& with_all_axes(std::size_t parameter, const Tensor& tensor);
  /// A tensor that has been bound, as the caller gave it.
  [[nodiscard]] const Tensor& given_tensor(std::size_t parameter) const;
  void check_scalars_of_empty_list() const;
  void check_presence() const;
  void check_repeating_axes() const;
  /// Sets what the key says of lengths and layouts.
  void classify();

  [[nodiscard]] const ir::Kernel& kernel() const { return signature_.kernel_; }
  [[nodiscard]] const ir::Parameter& declaration(std::size_t parameter) const {
    return kernel().parameters[parameter];
  }

  /// "'p'", or "'p[3]'" within a list.
  [[nodiscard]] std::string label(std::size_t parameter, std::size_t member) const;
  [[nodiscard]] std::string label(std::size_t parameter) const { return label(parameter, member_); }
  [[noreturn]] void refuse(std::string_view message) const;
  [[noreturn]] void refuse(std::size_t parameter, std::string_view problem) const;
  [[noreturn]] void refuse_position(std::size_t position, std::size_t count,
                                    bool follows_name) const;
  [[noreturn]] void refuse_repeat(std::size_t parameter) const;
  [[noreturn]] void refuse_non_tensor(std::size_t parameter, const Value& value) const;
  [[noreturn]] void refuse_self_overlap(std::size_t parameter, const Tensor& tensor) const;
  [[noreturn]] void refuse_overlap(const Footprint& a, const Footprint& b) const;
  [[noreturn]] void refuse_address(std::size_t parameter, const Tensor& tensor) const;
  [[noreturn]] void refuse_name(std::string_view name) const;
  [[noreturn]] void refuse_missing(std::size_t parameter) const;
  [[noreturn]] void refuse_dtype(std::size_t parameter, const Tensor& tensor) const;
  [[noreturn]] void refuse_rank(std::size_t parameter, const Tensor& tensor) const;
  [[noreturn]] void refuse_size(std::size_t parameter, std::size_t axis) const;
  [[noreturn]] void refuse_device(std::size_t parameter, const Tensor& tensor) const;

  const Signature& signature_;
  std::span<const Rule> rules_;
  Purpose purpose_;
  Call& call_;

  Set given_ = 0, lists_ = 0;

  /// The argument that set the call's device.
  std::size_t device_parameter_ = 0, device_member_ = 0;
  bool has_device_ = false;

  // The member in hand.
  std::size_t member_ = 0;
  Bound* arguments_ = nullptr;
  std::int64_t* dimensions_ = nullptr;
  ir::Specialization* specialization_ = nullptr;
  Set bound_types_ = 0;
  const Tensor* first_erased_ = nullptr;
  bool is_contiguous_ = true;
  bool has_repeating_axis_ = false;

  std::array<const Value*, ir::limits::parameters> values_;
};

}  // namespace kiln::signature
