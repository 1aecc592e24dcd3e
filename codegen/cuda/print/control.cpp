// Roles, loops and branches, and the operations that take one line.
#include <algorithm>
#include <utility>

#include "codegen/cuda/print/printer.hpp"

namespace kiln::codegen::cuda {

Printer::Printer(const Grid& grid, Statements& statements, detail::CodeWriter& out)
    : grid_(grid),
      kernel_(grid.kernel),
      code_(statements),
      out_(out),
      definitions_(definitions_in(kernel_, kernel_.body)),
      workarounds_(grid),
      maps_(tensor_maps_of(grid)),
      is_fused_(kernel_.values.size()) {
  const std::vector<int> uses = count_uses(kernel_, kernel_.body);
  find_fused(kernel_.body, uses);
  find_streamed(kernel_.body, uses);
  walk(kernel_.body, [&](const Op& op) {
    if (op.code != Opcode::load_shared && op.code != Opcode::dot) return;
    for (const Value operand : op.operands) {
      if (grid.storage(operand) == Storage::shared)
        read_by_threads_.insert(kernel_.values[operand].home);
    }
  });
}

// One lane could answer for its warp after a __syncwarp, but compute-sanitizer takes that for a
// race with the threads that refill the slot.
bool Printer::is_released_by_threads(int buffer) const {
  const Buffer::Fill fill = grid_.buffers[buffer].fill;
  return fill == Buffer::Fill::words ||
         (fill != Buffer::Fill::tma && read_by_threads_.contains(buffer));
}

void Printer::declare_buffers() {
  bool has_rings = false;
  for (std::size_t i = 0; i < grid_.buffers.size(); ++i) {
    const Buffer& buffer = grid_.buffers[i];
    if (buffer.depth == 0) continue;
    const bool is_ring = buffer.sync == Buffer::Sync::ring;
    has_rings |= is_ring;
    out_.line("{}<{}, {}, {}{}> buffer{};", is_ring ? "Ring" : "Buffer", buffer.offset,
              buffer.slot_bytes(), buffer.depth,
              is_ring ? fmt::format(", {}", buffer.barriers) : "", i);
  }
  if (!has_rings) return;
  out_.open("if (threadIdx.x == 0)");
  for (std::size_t i = 0; i < grid_.buffers.size(); ++i) {
    const Buffer& buffer = grid_.buffers[i];
    if (buffer.sync != Buffer::Sync::ring || buffer.depth == 0) continue;
    out_.line("buffer{}.initialize({}, {});", i,
              buffer.has_one_writer() ? 1 : 32 * grid_.roles[buffer.filler].warps,
              grid_.readers_of(buffer) * (is_released_by_threads(static_cast<int>(i)) ? 32 : 1));
  }
  out_.line("fence_async();");
  out_.close();
  out_.line("{}();", grid_.cluster > 1 ? "sync_cluster" : "__syncthreads");
}

void Printer::print_prelude() {
  for (const Op& op : kernel_.body.ops) {
    if (op.code != Opcode::role) code_.emit(op);
  }
}

void Printer::prefetch_maps() {
  for (std::size_t i = 0; i < maps_.size(); ++i) out_.line("prefetch({});", map_name(i));
}

void Printer::print() {
  std::map<int, const Op*> regions;
  for (const Op& op : kernel_.body.ops) {
    if (op.code == Opcode::role) regions[op.attributes.number] = &op;
  }
  if (!grid_.crosses_members()) print_prelude();
  declare_buffers();
  if (grid_.has_async_dots())
    out_.line("const int group = agreed(threadIdx.x / 128) - {:d};", grid_.has_producer());
  if (!grid_.has_producer()) return print_role(*regions[consumers]);

  // Of the registers that one thread of each group has, the producers keep what they need.
  const int groups = grid_.groups();
  const int all = grid_.even_registers() * (groups + 1);
  const bool is_scarce = groups > 1 || grid_.occupancy() > 1;
  const bool holds_tiles =
      regions.contains(gatherers) ||
      contains(*regions[loader], [](const Op& op) { return op.code == Opcode::combine; });
  const int kept = groups > 2 ? 32 : (holds_tiles ? 40 : 24);
  out_.open("if (group < 0)");
  if (is_scarce) out_.line("give_up_registers<{}>();", kept);
  // A whole warp runs the loader, so that its scalars live in uniform registers.
  out_.open("if (agreed(threadIdx.x / 32) == 0)");
  if (!grid_.crosses_members()) prefetch_maps();
  print_role(*regions[loader]);
  if (regions.contains(gatherers)) {
    out_.reopen("else");
    print_role(*regions[gatherers]);
  }
  out_.close();
  out_.reopen("else");
  if (is_scarce) out_.line("take_registers<{}>();", (all - kept) / groups / 8 * 8);
  print_role(*regions[consumers]);
  out_.close();
}

void Printer::print_role(const Op& region) {
  role_ = static_cast<RoleNumber>(region.attributes.number);
  if (role_ != consumers) {
    out_.line("const int thread = (threadIdx.x - {}) % 128;", role_ == loader ? 0 : 32);
  } else if (grid_.has_producer()) {
    // The remainder changes nothing, but shows NVRTC which bits of an element's index are its
    // slot's. It then keeps more indices in registers than three groups can spare.
    out_.line("int thread = (threadIdx.x - 128){};", grid_.groups() < 3 ? " % 256" : "");
  } else if (grid_.blocks > 1) {
    out_.line("const int thread = blockIdx.x % {0} * {1} + threadIdx.x % {1};", grid_.blocks,
              grid_.threads());
    out_.line("Cluster<{}, {}> cluster;", grid_.warps(), grid_.blocks);
  } else {
    out_.line("const int thread = threadIdx.x;");
  }
  if (contains(region, [](const Op& op) { return op.code == Opcode::store_async; }))
    out_.line("const int warp = agreed(thread / 32);");
  for (std::size_t i = 0; i < grid_.layouts.size(); ++i) {
    const Layout& layout = grid_.layouts[i];
    if (layout.threads > threads()) continue;
    if (layout.run > 0) {
      out_.line("RunLayout<{}, {}, {}, {}> layout{}{{thread}};", layout.threads, layout.across,
                layout.vector, layout.run, i);
      continue;
    }
    out_.line("{}<{}, {}{}> layout{}{{thread{}}};", layout.is_mma() ? "MmaLayout" : "BlockedLayout",
              layout.threads, layout.across,
              layout.is_mma() ? "" : fmt::format(", {}", layout.vector), i,
              layout.threads < threads() ? fmt::format(" % {}", layout.threads) : "");
  }
  if (role_ == consumers) declare_long_sums();
  print_block(region.blocks[0]);
}

void Printer::renew_thread() {
  out_.line("thread = opaque(threadIdx.x - 128){};", grid_.groups() < 3 ? " % 256" : "");
  for (std::size_t i = 0; i < grid_.layouts.size(); ++i) {
    const int own = grid_.layouts[i].threads;
    if (own <= threads())
      out_.line("layout{}.thread = thread{};", i, own < threads() ? fmt::format(" % {}", own) : "");
  }
}

void Printer::print_block(const Block& block) {
  for (const Op& op : block.ops) print(op);
}

void Printer::print(const Op& op) {
  const bool is_tile = !op.results.empty() && kernel_.shape(op.result()).is_tile();
  if (op.blocks.empty() && is_tile && is_inline(op.result())) return;
  if (info(op.code).notation == ir::Notation::internal || op.attributes.layout >= 0)
    code_.mark(op.location);
  const auto first = [&] { return code_.text(op.operands[0]); };
  const int buffer = op.attributes.buffer;
  switch (op.code) {
    case Opcode::programs: return print_programs(op);
    case Opcode::branch: return print_branch(op);
    case Opcode::loop: return print_loop(op);
    case Opcode::write: return print_write(op);
    case Opcode::combine: return print_combine(op);
    case Opcode::vote: return print_vote(op);
    case Opcode::copy: return print_copy(op);
    case Opcode::store_shared: return print_store_shared(op);
    case Opcode::load_shared: return print_load_shared(op);
    case Opcode::gather: return print_gather(op);
    case Opcode::shuffle: return print_shuffle(op);
    case Opcode::store_async: return print_store_async(op);
    case Opcode::dot:
    case Opcode::mma_start: return print_dot(op);
    case Opcode::mma_wait: return print_mma_wait(op);
    case Opcode::set_aside:
    case Opcode::scale_aside:
    case Opcode::add_aside: return print_long_sum(op);
    case Opcode::clear:
      return print_clear(
          op.operands[1], kernel_.shape(op.operands[1]),
          [&](Element& element) { return at(op.operands[0], element); },
          kernel_.shape(op.operands[0]).columns == 1);
    case Opcode::next_stage:
      return out_.line("const Slot {} = {}.{};", code_.name(op.result()), buffer_name(op.result()),
                       op.operands.empty() ? "next()" : fmt::format("at({})", first()));
    case Opcode::acquire:
      late_acquire_ = fmt::format("{}.acquire({});", buffer_name(op.operands[0]), first());
      if (grid_.buffer_of(op.operands[0]).fill == Buffer::Fill::tma &&
          !grid_.buffer_of(op.operands[0]).is_shared_by_cluster) {
        return;
      }
      return out_.line("{}", std::exchange(late_acquire_, {}));
    case Opcode::wait: return out_.line("{}.wait({});", buffer_name(op.operands[0]), first());
    case Opcode::release:
      if (grid_.buffer_of(op.operands[0]).sync != Buffer::Sync::ring) return;
      if (is_released_by_threads(kernel_.values[op.operands[0]].home))
        return out_.line("{}.release_by_threads({});", buffer_name(op.operands[0]), first());
      if (read_by_threads_.contains(kernel_.values[op.operands[0]].home))
        out_.line("__syncwarp();");
      return out_.line("{}.release{}({});", buffer_name(op.operands[0]),
                       grid_.buffer_of(op.operands[0]).is_shared_by_cluster ? "_in_cluster" : "",
                       first());
    case Opcode::fence: return out_.line("fence_async();");
    case Opcode::barrier:
      if (grid_.blocks > 1) return out_.line("cluster.sync();");
      return out_.line("sync_threads<{}>();", threads());
    case Opcode::commit_copies: return out_.line("commit_copies();");
    case Opcode::wait_copies: return out_.line("wait_copies<{}>();", op.attributes.number);
    case Opcode::wait_stores: return out_.line("wait_stores<{}>();", op.attributes.flag);
    case Opcode::take_turn: return out_.line("take_turn(group);");
    case Opcode::pass_turn:
      if (op.attributes.flag) out_.line("if (group == {})", grid_.groups() - 1);
      return out_.line("pass_turn<{}>(group);", grid_.groups());
    case Opcode::send:
      return out_.line("{}buffer{}.send({}({}));",
                       role_ == loader ? "" : "if (agreed(thread / 32) == 0) ", buffer,
                       code_.type(op.operands[0]), first());
    case Opcode::receive:
      return out_.line("const {0} {1} = buffer{2}.receive<{0}>();", code_.type(op.result()),
                       code_.name(op.result()), buffer);
    case Opcode::next_program:
      if (buffer < 0) return out_.line("{} += gridDim.x;", turn_);
      if (role_ != loader) return out_.line("{} = buffer{}.receive<u32>();", turn_, buffer);
      return out_.line("{} = buffer{}.send_next(arguments{}.counter, gridDim.x);", turn_, buffer,
                       grid_.member_inputs ? ".members[0]" : "");
    default: break;
  }
  if (is_reduction(op.code)) return print_reduction(op);
  if (is_tile) return op.code == Opcode::read ? print_read(op) : print_pointwise(op);
  code_.emit(op);
  if (!workarounds_.agrees_on_result(op)) return;
  const std::string agreed = code_.name_like(op.result());
  out_.line("const i32 {} = agreed({});", agreed, code_.text(op.result()));
  code_.bind(op.result(), agreed);
}

void Printer::open_programs_of_list(const std::string& program) {
  turn_ = "turn";
  out_.open("for (u32 turn = blockIdx.x; turn < arguments.programs;)");
  out_.line("const int member = member_of_program(arguments.first_block, arguments.count, turn);");
  out_.line("const u32 {} = turn - arguments.first_block[member];", program);
  for (const Value value : grid_.member_inputs.value_or(std::vector<Value>()))
    out_.line("const auto {0} = arguments.members[member].{0};", code_.name(value));
  print_prelude();
  if (role_ == loader) prefetch_maps();
}

void Printer::print_programs(const Op& op) {
  const std::string program = turn_ = code_.name(op.blocks[0].arguments[0]);
  if (grid_.crosses_members()) {
    open_programs_of_list(program);
  } else if (grid_.is_persistent()) {
    out_.open("for (u32 {0} = blockIdx.x; {0} < u32({1});)", program, code_.text(op.operands[0]));
  } else {
    out_.open();
    out_.line("const u32 {} = {}{};", program,
              grid_.member_inputs ? "(blockIdx.x - arguments.first_block[member])" : "blockIdx.x",
              grid_.blocks > 1 ? fmt::format(" / {}", grid_.blocks) : "");
  }
  if (role_ == consumers && grid_.is_persistent()) renew_thread();
  print_block(op.blocks[0]);
  out_.close();
}

std::string Printer::steering(const Op& control, Value value) {
  if (!workarounds_.agrees_on_steering(control, value)) return code_.text(value);
  std::string name = code_.name_like(value);
  out_.line("const auto {} = agreed({});", name, code_.text(value));
  return name;
}

std::string Printer::condition(const Op& loop, const std::string& text) {
  return Workarounds::votes_on(loop) ? fmt::format("__any_sync(~0u, {})", text) : text;
}

void Printer::declare(Value value) {
  const std::string& name = code_.name(value);
  if (grid_.storage(value) == Storage::shared) return out_.line("Slot {};", name);
  if (!grid_.is_in_registers(value)) return out_.line("{} {};", code_.type(value), name);
  out_.line("{} {}[{}];", grid_.storage(value) == Storage::packed ? "u32" : code_.type(value), name,
            grid_.slots(value));
}

void Printer::copy_value(const std::string& target, const std::string& source, Value like) {
  if (grid_.is_in_registers(like)) return out_.line("copy_registers({}, {});", target, source);
  out_.line("{} = {};", target, source);
}

void Printer::assign(std::span<const Value> targets, std::span<const Value> sources) {
  std::vector<std::string> texts;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    texts.push_back(code_.text(sources[i]));
    if (grid_.storage(targets[i]) == Storage::shared && workarounds_.agrees_on_slot(targets[i]))
      texts.back() = fmt::format("agreed_slot({})", texts.back());
    // A loop that swaps its variables would otherwise read one that it has just assigned.
    if (sources[i] == targets[i] || std::ranges::count(targets, sources[i]) == 0) continue;
    const std::string old = code_.fresh_name("old");
    out_.line("decltype({}) {};", code_.text(targets[i]), old);
    copy_value(old, std::exchange(texts.back(), old), targets[i]);
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (sources[i] != targets[i]) copy_value(code_.text(targets[i]), texts[i], targets[i]);
  }
}

void Printer::print_branch(const Op& op) {
  for (const Value result : op.results) declare(result);
  code_.mark(op.location);
  out_.open("if ({})", steering(op, op.operands[0]));
  print_block(op.blocks[0]);
  assign(op.results, op.blocks[0].yields);
  if (!op.blocks[1].ops.empty() || !op.results.empty()) out_.reopen("else");
  print_block(op.blocks[1]);
  assign(op.results, op.blocks[1].yields);
  out_.close();
}

void Printer::print_loop(const Op& op) {
  const LoopView loop{op};
  const std::span variables = std::span(loop.body().arguments).subspan(1);
  for (std::size_t i = 0; i < loop.variables(); ++i) {
    declare(op.results[i]);
    code_.bind(loop.current(i), code_.name(op.results[i]));
  }
  assign(variables, std::span(op.operands).subspan(2));
  if (workarounds_.renews_thread_before(op)) renew_thread();
  const std::string first = steering(op, loop.first());
  const std::string end =
      steering(op, loop.end()) + (op.is_while ? " && " + code_.text(loop.condition()) : "");
  const std::string& index = code_.name(loop.index());
  const bool is_large =
      contains(op, [](const Op& inner) { return is_dot(inner) || inner.code == Opcode::copy; });
  const std::string_view pragma = is_large ? "_Pragma(\"unroll 1\") " : "";
  code_.mark(op.location);
  out_.line("{} {} = {};", code_.type(loop.index()), index, first);
  if (op.attributes.flag) {
    out_.open("{}do", pragma);
  } else {
    out_.open("{}for (; {}; ++{})", pragma, condition(op, index + " < " + end), index);
  }
  print_block(loop.body());
  assign(variables, loop.body().yields);
  out_.close(op.attributes.flag ? " while (" + condition(op, "++" + index + " < " + end) + ");"
                                : "");
}

}  // namespace kiln::codegen::cuda
