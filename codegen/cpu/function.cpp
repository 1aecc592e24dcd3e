#include "codegen/cpu/function.hpp"

#include <bit>

#include "codegen/source_line.hpp"

namespace kiln::codegen::cpu {
namespace {

int width_of(DType dtype) { return dtype == DType::boolean ? 1 : ir::bits_of(dtype); }
bool is_native_float(DType dtype) { return dtype == DType::f32 || dtype == DType::f64; }

std::string scalar_text(ir::Scalar value) {
  if (value.dtype == DType::boolean) return value.to_string();
  if (!is_native_float(value.dtype)) return std::to_string(value.bits);
  return fmt::format("0x{:016X}", std::bit_cast<std::uint64_t>(value.to_double()));
}

Operand vector_of(Type type, const std::function<ir::Scalar(int)>& lane) {
  std::vector<std::string> lanes;
  lanes.reserve(type.lanes);
  for (int i = 0; i < type.lanes; ++i) lanes.push_back(constant(lane(i)).typed());
  return {type, fmt::format("<{}>", fmt::join(lanes, ", "))};
}

}  // namespace

Type Type::as_bits() const {
  const std::size_t size = size_of(dtype);
  if (size > 2) return with(size == 8 ? DType::u64 : DType::u32);
  return with(size == 2 ? DType::u16 : DType::u8);
}

std::string Type::text() const {
  std::string element = fmt::format("i{}", width_of(dtype));
  if (is_native_float(dtype)) element = dtype == DType::f32 ? "float" : "double";
  return lanes == 0 ? element : fmt::format("<{} x {}>", lanes, element);
}

std::string Type::suffix() const {
  return fmt::format("{}{}{}", lanes == 0 ? "" : fmt::format("v{}", lanes),
                     is_native_float(dtype) ? 'f' : 'i', width_of(dtype));
}

Operand constant(ir::Scalar value, int lanes) {
  const Type type{value.dtype, lanes};
  if (lanes == 0) return {type, scalar_text(value)};
  if (value.bits == 0) return {type, "zeroinitializer"};
  return vector_of(type, [&](int) { return value; });
}

Operand integer(ir::WideInt value, Type type) {
  return constant(ir::Scalar::from_integer(type.dtype, value), type.lanes);
}

Operand sequence(Type type, const std::function<std::int64_t(int)>& lane) {
  return vector_of(type, [&](int i) { return ir::Scalar::from_integer(type.dtype, lane(i)); });
}

void Function::append(std::string_view instruction) { body_ += fmt::format("  {}\n", instruction); }

std::string Function::assign(std::string_view instruction) {
  std::string name = fmt::format("%t{}", ++names_);
  line("{} = {}", name, instruction);
  return name;
}

Operand Function::binary(std::string_view instruction, const Operand& a, const Operand& b) {
  return value(a.type, "{} {}, {}", instruction, a.typed(), b.text);
}

Operand Function::compare(std::string_view predicate, const Operand& a, const Operand& b) {
  return value(a.type.with(DType::boolean), "{} {}, {}", predicate, a.typed(), b.text);
}

Operand Function::convert(std::string_view instruction, const Operand& from, DType to) {
  const Type type = from.type.with(to);
  if (type.text() == from.type.text()) return {type, from.text};
  return value(type, "{} {} to {}", instruction, from.typed(), type.text());
}

Operand Function::select(const Operand& condition, const Operand& a, const Operand& b) {
  return value(a.type, "select {}, {}, {}", condition.typed(), a.typed(), b.typed());
}

Operand Function::shuffle(const Operand& a, const Operand& b, const Operand& lanes) {
  return value({a.type.dtype, lanes.type.lanes}, "shufflevector {}, {}, {}", a.typed(), b.typed(),
               lanes.typed());
}

Operand Function::splat(const Operand& operand, int lanes) {
  if (operand.type.lanes == lanes) return operand;
  const Type type{operand.type.dtype, lanes};
  const Operand first =
      value(type, "insertelement {} poison, {}, i32 0", type.text(), operand.typed());
  return shuffle(first, first, integer(0, type.with(DType::i32)));
}

Operand Function::any(const Operand& mask) {
  return {
      {DType::boolean},
      call("i1", "llvm.vector.reduce.or." + mask.type.suffix(), {{mask.type.text(), mask.text}})};
}

std::string Function::call(std::string_view result, std::string_view name,
                           const std::vector<std::pair<std::string, std::string>>& arguments) {
  std::vector<std::string> types;
  std::vector<std::string> values;
  for (const auto& [type, text] : arguments) {
    types.push_back(type);
    values.push_back(fmt::format("{} {}", type, text));
  }
  declarations_.insert(fmt::format("declare {} @{}({})", result, name, fmt::join(types, ", ")));
  const std::string instruction =
      fmt::format("call {} @{}({})", result, name, fmt::join(values, ", "));
  if (result != "void") return assign(instruction);
  append(instruction);
  return {};
}

Operand Function::intrinsic(std::string_view name, const std::vector<Operand>& operands) {
  std::vector<std::pair<std::string, std::string>> arguments;
  arguments.reserve(operands.size());
  for (const Operand& operand : operands) arguments.emplace_back(operand.type.text(), operand.text);
  const Type type = operands[0].type;
  return {type, call(type.text(), fmt::format("llvm.{}.{}", name, type.suffix()), arguments)};
}

Variable Function::variable(Type type) {
  Variable result{type, fmt::format("%v{}", ++names_)};
  allocas_ += fmt::format("  {} = alloca {}\n", result.pointer, type.text());
  return result;
}

Operand Function::get(const Variable& variable) {
  return value(variable.type, "load {}, ptr {}", variable.type.text(), variable.pointer);
}

void Function::set(const Variable& variable, const Operand& operand) {
  line("store {}, ptr {}", splat(operand, variable.type.lanes).typed(), variable.pointer);
}

Variable Function::work_since_poll() {
  if (!work_since_poll_) {
    work_since_poll_ = variable({DType::i64});
    allocas_ += fmt::format("  store i64 0, ptr {}\n", work_since_poll_->pointer);
  }
  return *work_since_poll_;
}

std::string Function::new_label() { return fmt::format("b{}", ++names_); }

void Function::jump_and_start(const std::string& next, const std::string& label) {
  line("br label %{}", next);
  body_ += label + ":\n";
}

void Function::when(const Operand& condition, const std::function<void()>& then,
                    const std::function<void()>& otherwise) {
  const std::string first = new_label();
  const std::string second = new_label();
  const std::string end = new_label();
  line("br {}, label %{}, label %{}", condition.typed(), first, second);
  body_ += first + ":\n";
  then();
  jump_and_start(end, second);
  if (otherwise) otherwise();
  jump_and_start(end, end);
}

void Function::rarely(const Operand& condition, const std::function<void()>& then) {
  const std::string rare = new_label();
  const std::string end = new_label();
  line(R"(br {}, label %{}, label %{}, !prof !{{!"branch_weights", i32 1, i32 100000}})",
       condition.typed(), rare, end);
  body_ += rare + ":\n";
  then();
  jump_and_start(end, end);
}

void Function::return_if(const Operand& condition) {
  const std::string leave = new_label();
  const std::string stay = new_label();
  line("br {}, label %{}, label %{}", condition.typed(), leave, stay);
  body_ += fmt::format("{}:\n  ret void\n{}:\n", leave, stay);
}

void Function::repeat(const std::function<Operand()>& goes_on, const std::function<void()>& body) {
  const std::string head = new_label();
  const std::string inside = new_label();
  const std::string end = new_label();
  jump_and_start(head, head);
  line("br {}, label %{}, label %{}", goes_on().typed(), inside, end);
  body_ += inside + ":\n";
  body();
  jump_and_start(head, end);
}

void Function::count(const Operand& first, const Operand& end, std::int64_t step,
                     const std::function<void(const Operand&)>& body) {
  const Variable index = variable({DType::i64});
  set(index, first);
  repeat([&] { return compare("icmp slt", get(index), end); },
         [&] {
           const Operand now = get(index);
           body(now);
           set(index, binary("add nsw", now, integer(step)));
         });
}

void Function::mark(ir::Location location) {
  if (location.file == marked_.file && location.line == marked_.line) return;
  marked_ = location;
  line("; {}:{}", file_label(location), location.line);
}

std::string Function::finish(std::string_view heading) const {
  return fmt::format("define void {} nounwind {{\n{}{}  ret void\n}}\n", heading, allocas_, body_);
}

}  // namespace kiln::codegen::cpu
