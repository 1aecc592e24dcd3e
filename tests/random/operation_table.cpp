#include <fmt/format.h>

#include "tests/random/expressions.hpp"
#include "tests/random/generator.hpp"
#include "tests/random/values.hpp"

namespace kiln::test {

Trial operation_table(DType dtype) {
  const std::vector<ir::Scalar>& special = special_values(dtype);
  const std::size_t pairs = special.size() * special.size();
  const std::size_t count = pairs + 3001;
  Trial trial{fmt::format("the table of {}", name_of(dtype))};
  std::vector<std::string> declarations;
  const auto declare = [&](const std::string& name, std::string_view access, DType element) {
    declarations.push_back(fmt::format("{}: {}{}[*n]", name, access, name_of(element)));
    const View view = trial.allocate(element, {static_cast<std::int64_t>(count)});
    trial.arguments.push_back({name, false, {view}});
    return view.origin;
  };

  Dice dice(0);
  const auto input = [&](const std::string& name, DType element, std::size_t period) {
    const std::size_t origin = declare(name, "", element);
    for (std::size_t i = 0; i < count; ++i) {
      const ir::Scalar value = period > 0 && i < pairs ? special[i / period % special.size()]
                                                       : random_value(dice, element);
      value.store(&trial.memory[origin + i * size_of(element)]);
    }
    return name + "[i]";
  };
  const std::vector operands{input("a", dtype, 1), input("b", dtype, special.size()),
                             input("c", dtype, 0)};
  const std::vector choice{input("condition", DType::boolean, 0), operands[0], operands[1]};

  std::string body;
  const auto output = [&](std::string_view kind, std::string_view detail, DType element,
                          const std::string& value) {
    const std::string name = fmt::format("{}_{}", kind, detail);
    declare(name, "out ", element);
    body += fmt::format("    {}[i] = {}\n", name, value);
  };
  for (const ir::OpcodeInfo& row : ir::opcode_table) {
    if (!is_plain_arithmetic(row) || !row.accepts.contains(dtype)) continue;
    const std::span<const std::string> taken = row.code == ir::Opcode::select ? choice : operands;
    output("result", row.name, is_comparison(row.code) ? DType::boolean : dtype,
           operation_text(row, taken.first(row.arity)));
  }
  for (const DType to : ir::all_dtypes.members()) {
    output("cast", name_of(to), to, fmt::format("{}(a[i])", name_of(to)));
  }
  for (const DType to : bitcast_partners(dtype).members()) {
    output("bitcast", name_of(to), to, bitcast_text(dtype, to, operands[0]));
  }
  trial.text = fmt::format("{}kernel table({}) {{\n  each i in n {{\n{}  }}\n}}\n",
                           helper_functions(), fmt::join(declarations, ", "), body);
  return trial;
}

}  // namespace kiln::test
