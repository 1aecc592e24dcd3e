#include "ir/derivatives/gradients.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/derivatives/single_assignment.hpp"
#include "ir/limits.hpp"

namespace kiln::ir::derivatives {
namespace {

void check_parameter(const Kernel& kernel, const Parameter& tensor) {
  if (tensor.is_written && tensor.is_read) {
    fail(tensor.location,
         fmt::format("'{}' is 'inout', so its old contents are gone when its gradient is needed",
                     tensor.name),
         "write the result to an 'out' tensor");
  }
  const DTypeSet possible = kernel.possible_dtypes(tensor.type);
  if ((possible & reals) != DTypeSet{} && !reals.contains(possible)) {
    fail(tensor.location,
         fmt::format("'{}' may hold floats or not, but only floats have gradients", tensor.name));
  }
}

/// Along an axis that repeats. For a tile, which `loaded` may be, that has no end.
Value finds_element(Value index, Value extent, Value loaded, Emitter& out) {
  index = out.cast(index, DType::i64);
  Value finds =
      out.apply(Opcode::logical_and, {out.apply(Opcode::less_equal, {out.integer(0), index}),
                                      out.apply(Opcode::less, {index, extent})});
  if (loaded == no_value) return finds;
  for (const Opcode axis : {Opcode::rows_of, Opcode::columns_of}) {
    const Value size = out.add(axis, DType::i32, {loaded}).result();
    finds = out.apply(Opcode::logical_or,
                      {finds, out.apply(Opcode::greater, {size, out.integer(1, DType::i32)})});
  }
  return finds;
}

void retarget(std::vector<Op>& ops, int from, int to) {
  for (Op& op : ops) {
    if (op.parameter == from) op.parameter = to;
    for (Block& block : op.blocks) retarget(block.ops, from, to);
  }
}

/// Turns `present(link)` into that of `parameter`, or into true if that is negative. Gives whether
/// there was any.
bool answer_presence(std::vector<Op>& ops, int link, int parameter) {
  bool is_asked = false;
  for (Op& op : ops) {
    for (Block& block : op.blocks) is_asked |= answer_presence(block.ops, link, parameter);
    if (op.code != Opcode::present || op.parameter != link) continue;
    is_asked = true;
    op.parameter = parameter;
    if (parameter < 0)
      op = {.results = op.results, .location = op.location, .literal = {DType::boolean, 1}};
  }
  return is_asked;
}

}  // namespace

Gradients::Gradients(Kernel& kernel)
    : kernel_(kernel), primal_parameters_(static_cast<int>(kernel.parameters.size())) {
  for (int i = 0; i < primal_parameters_; ++i) {
    // The members of a list would each have a share of what they have in common.
    kernel.parameters[i].per_member = false;
    if (!kernel.parameters[i].is_tensor()) continue;
    check_parameter(kernel, kernel.parameters[i]);
    if (is_real(kernel, kernel.parameters[i].type)) declare_gradient(i);
  }
  const auto own = std::ranges::find(kernel.parameters, "deterministic", &Parameter::name);
  if (own != kernel.parameters.end() && own->kind == Parameter::Kind::constant &&
      own->type == DType::boolean) {
    deterministic_ = own->value;
  } else {
    const int flag = add_parameter({.name = "deterministic",
                                    .kind = Parameter::Kind::constant,
                                    .type = DType::boolean,
                                    .default_value = Scalar{DType::boolean, 0},
                                    .location = kernel.location});
    deterministic_ = kernel.parameters[flag].value;
  }
}

int Gradients::add_parameter(Parameter parameter) {
  const int index = static_cast<int>(kernel_.parameters.size());
  if (parameter.kind != Parameter::Kind::scratch) {
    const auto taken = std::ranges::find(kernel_.parameters, parameter.name, &Parameter::name);
    if (taken != kernel_.parameters.end())
      fail(taken->location, fmt::format("the derivative needs the name '{}'", parameter.name));
    if (kernel_.parameters.size() >= limits::parameters) {
      fail(parameter.location, fmt::format("with its gradients, the kernel has more than {} "
                                           "parameters",
                                           limits::parameters));
    }
  }
  parameter.value = kernel_.new_input(parameter.is_tensor() ? Type(DType::u64) : parameter.type,
                                      parameter.name, {.index = index});
  kernel_.parameters.push_back(std::move(parameter));
  return index;
}

void Gradients::declare_gradient(int tensor) {
  Parameter gradient = kernel_.parameters[tensor];
  gradient.name = "grad_" + gradient.name;
  gradient.is_read = gradient.is_written;
  gradient.is_written = !gradient.is_read;
  gradient.is_optional |= gradient.is_written;
  Emitter out(kernel_, kernel_.body.ops, gradient.location);
  const std::vector<Value> sizes = out.extents(tensor);
  std::vector<std::pair<std::size_t, Value>> own_sizes;
  for (std::size_t i = 0; i < gradient.axes.size(); ++i) {
    if (!gradient.axes[i].broadcasts) continue;
    const int dimension = static_cast<int>(kernel_.dimensions.size());
    const std::string name = fmt::format("{}_{}", gradient.name, i);
    own_sizes.emplace_back(
        i,
        kernel_.new_input(DType::i64, name, {.kind = Input::Kind::dimension, .index = dimension}));
    kernel_.dimensions.push_back({name, own_sizes.back().second});
    gradient.axes[i] = {.dimension = dimension};
  }
  const int index = parameters_[tensor] = add_parameter(std::move(gradient));
  for (const auto& [axis, size] : own_sizes) {
    Value fits = out.apply(Opcode::logical_not, {out.present(index)});
    for (const Value allowed : {out.integer(1), sizes[axis]})
      fits = out.apply(Opcode::logical_or, {fits, out.equal(size, allowed)});
    out.add(Opcode::require, {fits, sizes[axis], size}).text =
        fmt::format("axis {} of '{}' must have size 1 or {{}}, but has {{}}", axis,
                    kernel_.parameters[index].name);
  }
}

bool Gradients::has(int tensor) const {
  return is_real(kernel_, kernel_.parameters[tensor].type) && (!end_ || tensor < *end_);
}

bool Gradients::is_input(int tensor) const {
  return parameters_.contains(tensor) && kernel_.parameters[parameters_.at(tensor)].is_written;
}

Value Gradients::is_wanted(int tensor, Emitter& out) const {
  const auto found = parameters_.find(tensor);
  const bool may_be_absent =
      found != parameters_.end() && kernel_.parameters[found->second].is_optional;
  return may_be_absent ? out.present(found->second) : no_value;
}

int Gradients::new_scratch(int like, Type type, std::string_view prefix, Emitter& out) {
  const Parameter model = kernel_.parameters[like];
  const int index = add_parameter({.name = fmt::format("{}_{}", prefix, model.name),
                                   .kind = Parameter::Kind::scratch,
                                   .type = type,
                                   .is_erased = model.is_erased,
                                   .is_written = true,
                                   .per_member = true,
                                   .location = out.location(),
                                   .extents = out.extents(like)});
  out.add(Opcode::scratch, kernel_.parameters[index].extents).parameter = index;
  return index;
}

int Gradients::sums_of(int tensor) {
  const auto [found, is_new] = sums_.try_emplace(tensor);
  if (is_new) {
    Emitter out(kernel_, prologue_, kernel_.parameters[tensor].location);
    found->second = new_scratch(parameters_.contains(tensor) ? parameters_[tensor] : tensor,
                                wide(kernel_, kernel_.parameters[tensor].type), "sum", out);
  }
  return found->second;
}

void Gradients::survey(const Block& forward, const Declarations& declarations) {
  // A reader that may not run cannot be left to write a gradient alone.
  const int weight = &forward == &kernel_.body ? 1 : 2;
  for (const Op& op : forward.ops) {
    const DeclaredPass* pass = declarations.pass_of(op);
    if (first_pass_ == nullptr) first_pass_ = pass;
    if (pass == nullptr && !is_stage(op)) {
      if (op.code == Opcode::load) ++readers_[op.parameter];
      for (const Block& block : op.blocks) survey(block, declarations);
      continue;
    }
    std::set<int> read;
    walk(op.blocks[0], [&](const Op& inner) {
      if (inner.code == Opcode::load) read.insert(inner.parameter);
    });
    if (pass != nullptr) {
      // The function may read back its own results, which is then its own business.
      for (const auto& link : pass->links) read.erase(link.tensor);
      for (const auto& link : pass->links) readers_[link.tensor] += link.is_result ? 0 : weight;
    }
    for (const int tensor : read) readers_[tensor] += weight;
  }
  if (&forward == &kernel_.body) stored_by_block_ = check_single_assignment(kernel_, declarations);
}

bool Gradients::is_stored_directly(int tensor) const {
  return is_input(tensor) && readers_.at(tensor) == 1 && !sums_.contains(tensor);
}

void Gradients::add(int tensor, std::vector<Value> indices, bool is_masked, Value amount,
                    Setting setting, Emitter& out) {
  const int sums = sums_of(tensor);
  const bool is_atomic = setting != Setting::uniform;
  reached_.insert(tensor);
  if (is_atomic) accumulators_[sums] = tensor;
  out.when(is_wanted(tensor, out), [&](Emitter& wanted) {
    const std::vector<Axis> axes = kernel_.parameters[tensor].axes;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      if (!axes[i].broadcasts) continue;
      const Value repeats = wanted.equal(wanted.extents(parameters_[tensor])[i], wanted.integer(1));
      const Value is_read = finds_element(indices[i], wanted.extents(tensor)[i],
                                          setting == Setting::grid ? amount : no_value, wanted);
      indices[i] = wanted.apply(
          Opcode::select, {wanted.apply(Opcode::logical_and, {repeats, is_read}),
                           wanted.cast(wanted.integer(0), kernel_.type(indices[i])), indices[i]});
    }
    if (!is_atomic) amount = wanted.apply(Opcode::add, {wanted.load(sums, indices), amount});
    wanted.store(sums, indices, amount, is_masked).is_atomic = is_atomic;
  });
}

Value Gradients::of_stored(const Op& store, std::vector<Value> indices, Emitter& out) {
  const int tensor = store.parameter;
  const bool is_read = readers_[tensor] > 0;
  if (!has(tensor) && is_read) {
    fail(store.location,
         fmt::format("'{}' gets a float's bits here and is read later, which loses the gradient",
                     kernel_.parameters[tensor].name),
         "stop the gradient with detach(x)");
  }
  if (!is_read && !parameters_.contains(tensor)) return no_value;
  return out.load(is_read ? sums_of(tensor) : parameters_[tensor], std::move(indices),
                  store.is_masked);
}

Value Gradients::element_of(int tensor) {
  for (const auto& [element, owner] : elements_) {
    if (owner == tensor) return element;
  }
  return elements_.emplace(kernel_.new_value(kernel_.parameters[tensor].type), tensor).first->first;
}

bool Gradients::add_to_element(Value element, Value index, Value amount, bool is_whole,
                               Emitter& out) {
  if (!elements_.contains(element)) return false;
  const int tensor = elements_[element];
  if (is_whole && is_stored_directly(tensor) && first_pass_ == nullptr) {
    stored_directly_.insert(tensor);
    out.when(is_wanted(tensor, out),
             [&](Emitter& wanted) { wanted.store(parameters_[tensor], {index}, amount); });
  } else {
    add(tensor, {index}, false, amount, Setting::uniform, out);
  }
  return true;
}

int Gradients::new_total(Type type, Location where) {
  const int total = add_parameter({.name = "total",
                                   .kind = Parameter::Kind::scratch,
                                   .type = type,
                                   .is_written = true,
                                   .per_member = true,
                                   .location = where});
  Emitter out(kernel_, prologue_, where);
  out.add(Opcode::scratch).parameter = total;
  out.clear(total);
  return accumulators_[total] = total;
}

int Gradients::new_link(int tensor) {
  Emitter out(kernel_, prologue_, kernel_.parameters[tensor].location);
  return new_scratch(tensor, kernel_.parameters[tensor].type, "gradient", out);
}

void Gradients::connect(const DeclaredPass& pass, const DeclaredPass::Link& link, Emitter& before,
                        std::vector<Op>& body) {
  const int tensor = link.tensor;
  const bool repeats = std::ranges::any_of(kernel_.parameters[tensor].axes, &Axis::broadcasts);
  const bool is_guarded =
      answer_presence(body, link.gradient, parameters_.contains(tensor) ? parameters_[tensor] : -1);
  // Only the pass that runs last may write a parameter, since each checks its arguments first.
  if (link.is_result ? readers_[tensor] == 0 && parameters_.contains(tensor)
                     : &pass == first_pass_ && is_stored_directly(tensor) && !repeats) {
    retarget(body, link.gradient, parameters_[tensor]);
    kernel_.parameters[parameters_[tensor]].is_optional =
        kernel_.parameters[tensor].is_optional || (is_guarded && !link.is_result);
    stored_directly_.insert(tensor);
    return;
  }
  Emitter after(kernel_, body, before.location());
  Emitter& out = link.is_result ? before : after;
  out.when(is_wanted(tensor, out), [&](Emitter& wanted) {
    wanted.for_each_element(tensor, [&](Emitter& element, const std::vector<Value>& indices) {
      if (link.is_result) {
        element.store(link.gradient, indices, element.load(sums_of(tensor), indices));
      } else {
        add(tensor, indices, false, element.widened(element.load(link.gradient, indices)),
            repeats ? Setting::each : Setting::uniform, element);
      }
    });
  });
}

void Gradients::open(Emitter& out) {
  for (Op& op : prologue_) out.add(op.code) = std::move(op);
  for (const auto& entry : sums_) {
    const int tensor = entry.first;
    const int sums = entry.second;
    out.when(is_wanted(tensor, out), [&](Emitter& wanted) {
      if (is_input(tensor) || !parameters_.contains(tensor)) return wanted.clear(sums);
      wanted.for_each_element(sums, [&](Emitter& element, const std::vector<Value>& indices) {
        element.store(sums, indices, element.load(parameters_[tensor], indices));
      });
    });
  }
}

void Gradients::close(Emitter& out) {
  for (const auto& entry : parameters_) {
    const int tensor = entry.first;
    const int gradient = entry.second;
    if (!is_input(tensor) || stored_directly_.contains(tensor)) continue;
    out.when(is_wanted(tensor, out), [&](Emitter& wanted) {
      if (!sums_.contains(tensor)) return wanted.clear(gradient);
      wanted.for_each_element(gradient, [&](Emitter& element, const std::vector<Value>& indices) {
        element.store(gradient, indices, element.load(sums_[tensor], indices));
      });
    });
  }
}

}  // namespace kiln::ir::derivatives
