// The warp groups of the sm_90a lowering. A dot is issued where it stands and awaited where its
// result is first used; a ring's slot is released after the wait that covers its last reader.
#include <algorithm>
#include <deque>
#include <utility>

#include "codegen/cuda/tiles/hopper.hpp"
#include "codegen/cuda/tiles/overlap.hpp"
#include "codegen/cuda/tiles/program_writer.hpp"
#include "codegen/cuda/tiles/ring_reader.hpp"

namespace kiln::codegen::cuda::tiles {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

/// A dot with its operands ready, and the staged tiles that it is the last to read.
struct Flight {
  const Op* dot = nullptr;
  /// The value whose array it writes.
  Value value = ir::no_value;
  std::string sum, left, right;
  std::vector<Ticket> tickets;
};

class Consumer final : public ProgramWriter {
 public:
  using ProgramWriter::ProgramWriter;

  void run() {
    const bool adds_in_bulk =
        contains(plan_.grid, [&](const Op& op) { return plan_.adds_in_bulk(op); });
    // The remainder changes nothing, but shows NVRTC which bits of a place's index are its slot's.
    // It then keeps more indices in registers than three groups can spare.
    out_.line("const int thread = (threadIdx.x - 128){};", groups() < 3 ? " % 256" : "");
    if (adds_in_bulk) out_.line("const int warp = __shfl_sync(~0u, thread / 32, 0);");
    declare_layout();
    if (takes_turns()) out_.line("if (group == {0} - 1) pass_turn<{0}>(group);", groups());
    open_programs(plan_, false, code(), out_);
    emit_block(plan_.grid.blocks[0]);
    out_.close();
    if (adds_in_bulk) out_.line("await_bulk_adds();");
  }

 private:
  [[nodiscard]] int groups() const { return plan_.layout.warps() / 4; }
  [[nodiscard]] bool takes_turns() const { return plan_.grid.schedule.ping_pong && groups() > 1; }

  std::string offset_of(Value tile) override {
    return rings_.offset_of(rings_.ticket_of(plan_.ring_of(tile)));
  }

  void emit_block(const ir::Block& block) override {
    // Dots of an outer block stay in flight only past blocks that have none of their own.
    std::deque<Flight> outer = std::exchange(flights_, {});
    for (const Op& op : block.ops) emit(op);
    rings_.release_rows(block);
    land_all();
    flights_ = std::move(outer);
  }

  void emit(const Op& op) {
    if (plan_.has_ring(op)) rings_.take_ticket(op);
    if (rings_.loads_rows(op)) {
      land_inputs_of(op);
      rings_.load_rows(op);
    }
    if (plan_.has_ring(op)) return;
    if (steers_program(plan_, op)) return emit_agreed_read(op, code(), out_);
    if (op.code == Opcode::dot) return issue(prepare(op));
    if (contains(op, [](const Op& inner) { return inner.code == Opcode::dot; })) {
      land_all();
    } else if (!op.blocks.empty() || op.results.empty() ||
               plan_.residences[op.result()] != Residence::fused) {
      land_inputs_of(op);
    }
    rings_.await_tiles(op);
    if (const std::optional<Overlap> overlap = find_overlap(plan_, op)) {
      overlap->first != nullptr ? emit_delayed(op, *overlap) : emit_chained(op, *overlap);
      return fragments_.join_totals(op);
    }
    if (plan_.adds_in_bulk(op)) return emit_bulk_add(plan_, op, fragments_, out_);
    emit_plain(op);
    rings_.release(rings_.tickets_of(op));
  }

  Flight prepare(const Op& dot) {
    land_inputs_of(dot);

    const Value result = dot.result();
    Flight flight{&dot, result, code().name(result)};
    flight.left = prepare_operand(dot, 0, "fence_async();");
    flight.right = prepare_operand(dot, 1, "fence_async();");
    flight.tickets = rings_.tickets_of(dot);
    code().declare_undefined(result, fragments_.slots(result));
    if (accumulates(dot)) fragments_.start_sum(flight.sum, dot);
    rings_.await_tiles(dot);
    if (may_lose_left_operand(plan_, dot)) out_.line("seem_to_write({});", flight.left);
    return flight;
  }

  [[nodiscard]] bool accumulates(const Op& dot) const {
    return !plan_.residences.is_constant(dot.operands[2], 0);
  }

  void write_issue(const Flight& flight) {
    const Op& dot = *flight.dot;
    code().mark(dot.location);
    out_.line("issue_dot<{}, {}, {}, {}>({}, {}, {}, group, {});", step_name(dot),
              kernel_.shape(dot.result()).columns, kernel_.shape(dot.operands[0]).columns,
              plan_.layout.threads, flight.sum, flight.left, flight.right, accumulates(dot));
  }

  void pin(const Flight& flight) {
    out_.line("pin({});", flight.sum);
    if (plan_.has_left_in_registers(*flight.dot) &&
        plan_.residences[flight.dot->operands[0]] != Residence::staged)
      out_.line("pin({});", flight.left);
  }

  void issue(Flight flight) {
    pin(flight);
    write_issue(flight);
    flights_.push_back(std::move(flight));
  }

  /// Waits for the oldest `count` dots.
  void land(std::size_t count) {
    if (count == 0) return;
    out_.line("await_dots<{}>();", flights_.size() - count);
    for (; count > 0; --count, flights_.pop_front()) {
      pin(flights_.front());
      rings_.release(flights_.front().tickets);
    }
  }

  void land_all() { land(flights_.size()); }

  void land_inputs_of(const Op& op) {
    std::vector<Value> inputs = captures_of(op);
    if (op.code == Opcode::dot) {
      inputs = {plan_.residences.operand_of(op, 0).tile, plan_.residences.operand_of(op, 1).tile,
                op.operands[2]};
    }
    std::size_t count = 0;
    for (const Value input : inputs) {
      for (const Value array : fragments_.arrays_behind(input)) {
        for (std::size_t i = count; i < flights_.size(); ++i) {
          if (flights_[i].value == array) count = i + 1;
        }
      }
    }
    land(count);
  }

  /// The loop's last dot, which works in the loop's variable and on the last round's tiles.
  Flight late_flight(const Overlap& overlap) {
    const Op& dot = *overlap.last;
    Flight flight{&dot, overlap.sum, fragments_.array(overlap.sum)};
    code().bind(dot.result(), code().text(overlap.sum));
    flight.tickets = rings_.tickets_of(dot);
    for (Ticket& ticket : flight.tickets) {
      ticket.name = code().fresh_name("late");
      out_.line("u32 {0} = 0, {0}_offset = 0;", ticket.name);
    }
    for (const std::size_t side : {0, 1}) {
      std::string& text = side == 0 ? flight.left : flight.right;
      if (side == 0 && plan_.has_left_in_registers(dot)) {
        text = declare_pairs(dot.operands[0]);
        continue;
      }
      const DotOperand operand = plan_.residences.operand_of(dot, side);
      text = in_shared(operand, offset_of(operand.tile));
      for (const Ticket& late : flight.tickets) {
        if (late.ring->read->result() == operand.tile)
          text = in_shared(operand, late.name + "_offset");
      }
    }
    return flight;
  }

  void remember_tickets(const Flight& late) {
    for (const Ticket& ticket : late.tickets) {
      out_.line("{} = {};", ticket.name, rings_.ticket_of(*ticket.ring).name);
      // The shuffle keeps it in a uniform register, where wgmma needs its descriptors.
      out_.line("{}_offset = __shfl_sync(~0u, {}, 0);", ticket.name, rings_.offset_of(ticket));
    }
  }

  /// Opens the branch for a loop that has rounds, with its index declared. Paths must not meet
  /// while a dot is in flight, since ptxas copies registers where they do.
  void open_unless_empty(const Op& loop) {
    out_.open("if ({0} {1} = {2}; {1} < {3})", code().type(loop.operands[0]),
              code().name(loop.blocks[0].arguments[0]), code().text(loop.operands[0]),
              code().text(loop.operands[1]));
  }

  void emit_chained(const Op& loop, const Overlap& overlap) {
    begin_loop(loop);
    const Flight late = late_flight(overlap);
    const std::string index = code().name(loop.blocks[0].arguments[0]);
    open_unless_empty(loop);
    out_.line("pin({});", late.sum);
    out_.open("_Pragma(\"unroll 1\") do");
    for (const Op& op : loop.blocks[0].ops) {
      if (&op != overlap.last) {
        emit(op);
        continue;
      }
      rings_.await_tiles(op);
      write_issue({&op, overlap.sum, late.sum, prepare_operand(op, 0), prepare_operand(op, 1)});
      out_.line("await_dots<1>();");
      out_.open("if ({} != {})", index, code().text(loop.operands[0]));
      rings_.release(late.tickets);
      out_.close();
      remember_tickets(late);
    }
    rings_.release_rows(loop.blocks[0]);
    end_round(loop);
    out_.close(fmt::format(" while (++{} < {});", index, code().text(loop.operands[1])));
    out_.line("await_dots<0>(), pin({});", late.sum);
    rings_.release(late.tickets);
    out_.close();
    rings_.release(rings_.tickets_of(loop));
  }

  [[nodiscard]] bool follows_maxima(const Op& op) const {
    const Op* test =
        op.code == Opcode::branch ? plan_.residences.definition(op.operands[0]) : nullptr;
    return test != nullptr && test->code == Opcode::any_above;
  }

  void emit_delayed_round(const Op& loop, const Overlap& overlap, const Flight& late,
                          bool is_first) {
    for (const Op& op : loop.blocks[0].ops) {
      if (&op == overlap.first && !is_first) {
        Flight flight = prepare(op);
        if (takes_turns()) out_.line("take_turn(group);");
        issue(std::move(flight));
        issue(late);
        if (takes_turns()) out_.line("pass_turn<{}>(group);", groups());
      } else if (&op == overlap.last) {
        // Waiting for the tiles here also keeps ptxas from moving the wait for the dot any earlier.
        rings_.await_tiles(op);
        land_all();
        if (plan_.has_left_in_registers(op))
          fragments_.fill_pairs(late.left, plan_.residences.operand_of(op, 0).tile);
        fragments_.start_sum(late.sum, op);
        remember_tickets(late);
      } else if (is_first && op.code == Opcode::any_above) {
        // Yes is always a safe answer, and a first round nearly always has a rise.
        code().bind(op.result(), "true");
      } else {
        emit(op);
        if (flights_.empty() || !follows_maxima(op) || &op > overlap.last) continue;
        // The maxima have hidden the late dot. With its registers free and no wait ahead, packing
        // the next weights into them fills the gaps between the exponentials.
        for (const Ticket& ticket : late.tickets) {
          if (ticket.ring->read > &op) rings_.await_next(*ticket.ring);
        }
        land_all();
      }
    }
    rings_.release_rows(loop.blocks[0]);
    end_round(loop);
  }

  void emit_delayed(const Op& loop, const Overlap& overlap) {
    begin_loop(loop);
    const Flight late = late_flight(overlap);
    const std::string end = code().text(loop.operands[1]);
    const std::string index = code().name(loop.blocks[0].arguments[0]);
    std::vector<Ticket> early = rings_.tickets_of(loop);
    const auto kept = std::partition(early.begin(), early.end(), [&](const Ticket& held) {
      return !plan_.residences.consumes(*overlap.last, held.ring->read->result());
    });
    const std::vector<Ticket> last(kept, early.end());
    early.erase(kept, early.end());

    open_unless_empty(loop);
    out_.open();
    fragments_.in_own_scope([&] { emit_delayed_round(loop, overlap, late, true); });
    out_.close();
    out_.open("_Pragma(\"unroll 1\") while (++{} < {})", index, end);
    emit_delayed_round(loop, overlap, late, false);
    out_.close();
    rings_.release(early);
    issue(late);
    land_all();
    out_.reopen("else");
    rings_.release(early);
    out_.close();
    rings_.release(last);
  }

  std::deque<Flight> flights_;
  RingReader rings_{plan_, fragments_, out_};
};

}  // namespace

void emit_consumer(const GridPlan& plan, Statements& statements, detail::CodeWriter& out) {
  Consumer(plan, statements, out).run();
}

}  // namespace kiln::codegen::cuda::tiles
