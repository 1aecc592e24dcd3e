#include "ir/verify.hpp"

#include "codegen/cuda/schedule/editing.hpp"
#include "codegen/cuda/schedule/passes.hpp"

namespace kiln::codegen::cuda {
namespace {

class ScheduleVerifier {
 public:
  ScheduleVerifier(const Grid& grid, const Op& op) : grid_(grid), op_(op) {}

  void check() const {
    const std::vector<Value>& in = op_.operands;
    switch (op_.code) {
      case Opcode::branch:
      case Opcode::loop: return check_control();
      case Opcode::acquire:
      case Opcode::wait:
      case Opcode::release:
      case Opcode::load_shared: return expect(in[0], Storage::shared);
      case Opcode::gather:
        for (const Value index : std::span(in).last(2)) expect_in_layout(index);
        return expect(in[0], Storage::shared);
      case Opcode::copy:
      case Opcode::clear:
      case Opcode::store_async:
        for (const Value operand : std::span(in).first(in.size() - 1))
          expect(operand, Storage::rematerialized);
        return expect(in.back(), Storage::shared);
      case Opcode::store_shared: expect_in_layout(in[0]); return expect(in[1], Storage::shared);
      case Opcode::dot:
      case Opcode::mma_start:
        if (grid_.storage(in[0]) != Storage::packed) expect(in[0], Storage::shared);
        expect(in[1], Storage::shared);
        for (const Value operand : std::span(in).subspan(2)) expect_in_layout(operand);
        return;
      case Opcode::mma_wait: return;
      case Opcode::write: expect_in_layout(in.back()); [[fallthrough]];
      case Opcode::read:
        for (const Value operand : std::span(in).first(3)) expect_in_layout(operand);
        return;
      default:
        for (const Value operand : in) expect_in_layout(operand);
    }
  }

 private:
  void expect(Value value, Storage storage) const {
    require(grid_.storage(value) == storage, op_, "has an operand in the wrong storage");
  }

  void expect_in_layout(Value value) const {
    if (grid_.storage(value) == Storage::rematerialized) return;
    require(
        grid_.is_in_registers(value) && grid_.kernel.values[value].home == op_.attributes.layout,
        op_, "has an operand in another layout");
  }

  void expect_alike(Value value, Value model) const {
    const ir::ValueInfo& a = grid_.kernel.values[value];
    const ir::ValueInfo& b = grid_.kernel.values[model];
    require(a.storage == b.storage && a.home == b.home, op_,
            "passes a value on in another storage");
  }

  void check_control() const {
    for (std::size_t i = 0; i < op_.results.size(); ++i) {
      for (const Block& block : op_.blocks) expect_alike(block.yields[i], op_.results[i]);
      if (op_.code != Opcode::loop) continue;
      expect_alike(LoopView{op_}.initial(i), op_.results[i]);
      expect_alike(LoopView{op_}.current(i), op_.results[i]);
    }
  }

  const Grid& grid_;
  const Op& op_;
};

}  // namespace

void verify(const Grid& grid) {
  ir::verify(grid.kernel);
  walk(grid.kernel.body, [&](const Op& op) { ScheduleVerifier(grid, op).check(); });
}

}  // namespace kiln::codegen::cuda
