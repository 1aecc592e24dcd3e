#include <algorithm>

#include "ir/lowering/lowering.hpp"

namespace kiln::ir::lowering {
namespace {

/// Each attempt gives one more value its type, and all of them count against the file's size.
template <typename Work>
auto with_inferred_types(const syntax::Module& module, std::size_t& size, const Work& work) {
  InferredTypes inferred;
  while (true) {
    try {
      Lowering lowering(module, size, inferred);
      return work(lowering);
    } catch (const Retype& found) {
      inferred.insert_or_assign(found.origin, found);
    }
  }
}

bool is_untyped(const Operand& operand) { return operand.untyped.allowed != DTypeSet{}; }

/// The types that operands may still take, so that an operation which has been done on them as i64
/// or f64 means what it meant: no narrow one, no unsigned difference, and no fraction of `j / 2`.
DTypeSet safe_types(const OpcodeInfo& operation, Type type) {
  const Opcode code = operation.code;
  if (code == Opcode::select || code == Opcode::min || code == Opcode::max) return numbers;
  DTypeSet safe{DType::i32, DType::i64};
  if (code != Opcode::subtract && code != Opcode::negate)
    safe = safe | DTypeSet{DType::u32, DType::u64};
  if (code != Opcode::divide || type == DType::f64) safe = safe | DTypeSet{DType::f32, DType::f64};
  return safe & operation.accepts;
}

}  // namespace

Kernel lower_kernel(const syntax::Module& module, const syntax::Definition& definition,
                    std::size_t& size) {
  return with_inferred_types(module, size,
                             [&](Lowering& lowering) { return lowering.lower_kernel(definition); });
}

Kernel lower_derivative(const syntax::Module& module, const syntax::Definition& primal,
                        const syntax::Name& name, std::size_t& size) {
  return with_inferred_types(
      module, size, [&](Lowering& lowering) { return lowering.lower_derivative(primal, name); });
}

void check_function(const syntax::Module& module, const syntax::Definition& definition,
                    std::size_t& size) {
  with_inferred_types(module, size,
                      [&](Lowering& lowering) { lowering.check_function(definition); });
}

Untyped Lowering::new_untyped(Type& type, DTypeSet allowed, Location where) {
  const Untyped::Origin origin{untyped_count_++, where.offset};
  const auto found = inferred_.find(origin);
  if (found == inferred_.end()) return {origin, allowed};
  type = found->second.type;
  return {origin, found->second.is_final ? DTypeSet{} : reals};
}

Untyped Lowering::untyped_result(const OpcodeInfo& operation, std::span<const Operand> operands,
                                 Type& type, Location where) {
  if (is_comparison(operation.code)) return {};
  Untyped result;
  const auto is_literal = [](const Operand& operand) { return operand.literal() != nullptr; };
  const auto is_open = [&](const Operand& operand) {
    return is_literal(operand) || is_untyped(operand);
  };
  const DTypeSet allowed = safe_types(operation, type);
  if (std::ranges::all_of(operands, is_literal)) {
    const DTypeSet whole = operation.code == Opcode::divide ? integers : numbers;
    result = new_untyped(type, operation.accepts & (type == DType::f64 ? reals : whole), where);
  } else if (std::ranges::all_of(operands, is_open)) {
    result = std::ranges::find_if(operands, is_untyped)->untyped;
    for (const Operand& operand : operands) {
      if (!is_untyped(operand)) continue;
      DTypeSet& left = restricted_.try_emplace(operand.untyped.origin, numbers).first->second;
      left = left & allowed;
    }
  }
  result.widens =
      std::ranges::any_of(operands, [](const Operand& operand) { return operand.untyped.widens; });
  return result;
}

void Lowering::retype_if_untyped(const Untyped& untyped, Type type, bool is_final) const {
  const auto left = restricted_.find(untyped.origin);
  const DTypeSet allowed = untyped.allowed & (left == restricted_.end() ? numbers : left->second);
  if (!allowed.contains(kernel_.possible_dtypes(type))) return;
  // It has met this type before, but something between its origin and here does not follow it.
  const auto earlier = inferred_.find(untyped.origin);
  if (earlier != inferred_.end() && (earlier->second.is_final || !is_final)) return;
  throw Retype{untyped.origin, type, is_final};
}

void Lowering::retype_if_untyped(const Operand& a, const Operand& b) const {
  retype_if_untyped(a.untyped, type_of(b), !is_untyped(b));
  retype_if_untyped(b.untyped, type_of(a), !is_untyped(a));
}

Type Lowering::whole_or_real(std::span<const Operand> operands, DTypeSet allowed) const {
  const auto is_fraction = [&](const Operand& operand) { return type_of(operand) == DType::f64; };
  const bool needs_fraction =
      !allowed.contains(DType::i64) || std::ranges::any_of(operands, is_fraction);
  if (!needs_fraction || !allowed.contains(DType::f64)) return DType::i64;
  for (const Operand& operand : operands) retype_if_untyped(operand.untyped, DType::f64, false);
  return std::ranges::all_of(operands, &Operand::literal) ? DType::f64 : DType::i64;
}

Operand Lowering::converted(const Operand& source, Type type, const Untyped& untyped,
                            std::string_view role) {
  const Type given = type_of(source);
  if (given != type && (source.literal() == nullptr || given == DType::f64))
    retype_if_untyped(untyped, given, source.literal() == nullptr && !is_untyped(source));
  return {value_of(source, type, role), source.location, untyped};
}

void Lowering::widen_to_index(std::span<Operand> operands) {
  if (std::ranges::none_of(operands, [](const Operand& operand) { return operand.untyped.widens; }))
    return;
  constexpr DTypeSet narrower{DType::i8, DType::i16, DType::i32};
  for (Operand& operand : operands) {
    if (operand.value() == nullptr || !narrower.contains(kernel_.possible_dtypes(type_of(operand))))
      continue;
    operand = {at(operand.location).cast(*operand.value(), DType::i64), operand.location};
  }
}

}  // namespace kiln::ir::lowering
