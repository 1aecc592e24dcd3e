#include "tests/random/parameters.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "tests/random/values.hpp"

namespace kiln::test {
namespace {

std::int64_t elements_of(const Shape& shape) { return Tensor(nullptr, DType::u8, shape).size(); }

}  // namespace

Parameters::Parameters(Dice& dice, Trial& trial)
    : dice_(dice),
      trial_(trial),
      takes_lists_(!dice.one_in(6)),
      is_list_(takes_lists_ && dice.one_in(2)) {
  // More members than one launch on a GPU can carry.
  const bool is_long = is_list_ && dice.one_in(16);
  const Layout other = dice.pick({Layout::misaligned, Layout::permuted, Layout::strided});
  members_.resize(is_long ? 300 : dice.between(1, is_list_ ? 4 : 1));
  for (Member& member : members_) {
    int size = dice.pick({0, 1, 7, 64, 100, 255, 1024, 1500, 2047, 2048, 2049, 4096, 5000});
    if (dice.one_in(60)) size = 70'000;
    member = {random_shape(is_long ? size % 40 : size), dice.one_in(2) ? other : Layout::dense};
  }
}

Shape Parameters::random_shape(int size) {
  if (!takes_lists_) return {size};
  if (size == 1 && dice_.one_in(2)) return {};
  Shape shape{size};
  for (int splits = dice_.pick({0, 1, 1, 1, 2, 5}); splits > 0; --splits) {
    const int axis = dice_.between(1, 5);
    shape.front() = (shape.front() + axis - 1) / axis;
    shape.push_back(axis);
  }
  return shape;
}

Shape Parameters::random_strides(const Shape& shape, Layout layout, bool is_written) {
  const bool is_strided = layout == Layout::strided;
  std::vector<std::size_t> innermost_first(shape.size());
  std::iota(innermost_first.begin(), innermost_first.end(), 0);
  if (layout != Layout::permuted && (!is_strided || dice_.one_in(2))) {
    std::reverse(innermost_first.begin(), innermost_first.end());
  }
  Shape strides(shape.size());
  std::int64_t step = is_strided ? dice_.between(1, 2) : 1;
  for (const std::size_t axis : innermost_first) {
    strides[axis] = step * (is_strided ? dice_.pick({1, 1, 1, -1, is_written ? 1 : 0}) : 1);
    step *= std::max<std::int64_t>(shape[axis], 1) + (is_strided && dice_.one_in(3) ? 1 : 0);
  }
  return strides;
}

View Parameters::random_view(DType dtype, const Shape& shape, Layout layout, bool is_written) {
  const int shift = layout == Layout::misaligned ? dice_.between(0, 3) : 0;
  const View view = trial_.allocate(dtype, shape, random_strides(shape, layout, is_written), shift);
  for (std::size_t at = view.begin; at < view.end; at += size_of(dtype)) {
    random_value(dice_, dtype).store(&trial_.memory[at]);
    // Any byte but 0 is true.
    if (dtype == DType::boolean) trial_.memory[at] <<= dice_.pick({0, 0, 1, 7});
  }
  return view;
}

std::string Parameters::declare(std::string_view stem, const std::string& type, bool per_member,
                                const std::function<Given::Item(const Member&)>& item_of) {
  Given given{fmt::format("{}{}", stem, count()), is_list_ && per_member};
  for (const Member& member : std::span(members_).first(per_member ? members_.size() : 1)) {
    given.items.push_back(item_of(member));
  }
  declarations_.push_back(fmt::format("{}: {}", given.name, type));
  return trial_.arguments.emplace_back(std::move(given)).name;
}

std::string Parameters::stream_type(std::string_view access, std::string_view element) const {
  return fmt::format("{}{}{}[{}n]", access, access.empty() ? "" : " ", element,
                     takes_lists_ ? "*" : "");
}

std::string Parameters::stream(DType dtype, std::string_view access) {
  return declare("x", stream_type(access, name_of(dtype)), true, [&](const Member& member) {
    return random_view(dtype, member.shape, member.layout, !access.empty());
  });
}

std::string Parameters::optional_stream(DType dtype) {
  const bool is_absent = dice_.pick({true, false, false});
  return declare("maybe", stream_type("inout", name_of(dtype)) + "?", true,
                 [&](const Member& member) -> Given::Item {
                   if (is_absent) return {};
                   return random_view(dtype, member.shape, member.layout, true);
                 });
}

std::string Parameters::generic_stream() {
  const ir::DTypeSet allowed = dice_.pick({ir::floats, ir::numbers});
  const std::vector used{dice_.dtype(allowed), dice_.dtype(allowed)};
  type_variables_ = fmt::format("<T: {}>", allowed.spelling());
  return declare("generic", stream_type("inout", "T"), true, [&](const Member& member) {
    return random_view(dice_.pick(used), member.shape, member.layout, true);
  });
}

std::string Parameters::tensor(DType dtype, std::string_view access, bool per_member,
                               const ShapeRule& shape) {
  const Shape example = shape(0);
  const bool is_fixed = example == shape(1 << 20);
  std::vector<std::string> axes;
  for (const std::int64_t size : example) {
    const std::string name = fmt::format("size{}_{}", count(), axes.size());
    axes.push_back(is_fixed ? dice_.pick({name, "const " + name, std::to_string(size)}) : name);
  }
  const std::string type =
      fmt::format("{}{}{}{}[{}]", per_member && takes_lists_ ? "each " : "", access,
                  access.empty() ? "" : " ", name_of(dtype), fmt::join(axes, ", "));
  return declare("t", type, per_member, [&](const Member& member) {
    return random_view(dtype, shape(elements_of(member.shape)), member.layout, !access.empty());
  });
}

std::string Parameters::scalar(DType dtype, bool per_member) {
  const bool is_tensor = dice_.one_in(3);
  const DType held = ir::is_float(dtype) && dice_.one_in(3) ? DType::i8 : dtype;
  const std::string type =
      fmt::format("{}{}", per_member && takes_lists_ ? "each " : "", name_of(dtype));
  return declare("s", type, per_member, [&](const Member& /*member*/) -> Given::Item {
    if (is_tensor) return random_view(held, {}, Layout::dense, false);
    return random_value(dice_, held);
  });
}

std::string Parameters::constant(DType dtype) {
  const std::string name =
      declare("c", std::string(name_of(dtype)), false,
              [&](const Member& /*member*/) { return random_value(dice_, dtype); });
  declarations_.back().insert(0, "const ");
  return name;
}

std::string Parameters::signature() const {
  return fmt::format("{}(\n    {})", type_variables_, fmt::join(declarations_, ",\n    "));
}

}  // namespace kiln::test
