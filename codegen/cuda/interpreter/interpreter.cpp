#include "codegen/cuda/interpreter/interpreter.hpp"

#include <algorithm>
#include <random>
#include <utility>

#include "codegen/cuda/interpreter/warp.hpp"
#include "ir/interpreter/machine.hpp"
#include "ir/reduction.hpp"
#include "kiln/error.hpp"

namespace kiln::codegen::cuda {
namespace interpreter {
namespace {

using ir::interpreter::Machine;

void run_cluster(GridRun& run, std::uint32_t first_block, std::mt19937_64& random) {
  const int size = run.grid.cluster;
  std::vector<std::uint32_t> times;
  std::vector<BlockState> blocks;
  blocks.reserve(size);
  for (int rank = 0; rank < size; ++rank) blocks.emplace_back(run.grid, first_block + rank, times);
  std::vector<Warp> warps;
  for (int rank = 0; rank < size; ++rank) {
    for (std::size_t role = 0; role < run.grid.roles.size(); ++role) {
      for (int index = 0; index < run.grid.roles[role].warps; ++index)
        warps.emplace_back(run, blocks[rank], blocks[size - 1 - rank],
                           static_cast<RoleNumber>(role), index);
    }
  }
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    const std::size_t first = random() % warps.size();
    for (std::size_t i = 0; i < warps.size(); ++i) {
      // Bursts of very different lengths let one warp get far ahead of another.
      Warp& warp = warps[(first + i) % warps.size()];
      for (int steps = 1 << random() % 12; steps > 0 && warp.step(); --steps) has_moved = true;
    }
  }
  std::vector<Clock> clocks(size);
  for (std::size_t i = 0; i < warps.size(); ++i) {
    warps[i].check_finished();
    clocks[i * size / warps.size()].join(warps[i].clock());
  }
  for (int rank = 0; rank < size; ++rank) blocks[rank].check_finished(clocks[rank]);
}

/// Host code, scalar stages and `each` stages go to the reference interpreter's machine.
class ProgramRun {
 public:
  ProgramRun(const ir::Program& program, const ir::BoundMember& call, const SimulatedGpu& gpu)
      : program_(program),
        kernel_(program.kernel),
        call_(call),
        gpu_(gpu),
        random_(gpu.seed),
        dependences_(kernel_),
        machine_(kernel_, dependences_, call, true, no_printing_, nullptr) {}

  void run(std::span<const Grid> grids) {
    for (std::size_t i = 0; i < call_.arguments.size(); ++i) {
      machine_.addresses().bind(static_cast<int>(i), kernel_.parameters[i].type.dtype,
                                call_.arguments[i]);
    }
    for (const ir::Input& input : kernel_.inputs) machine_[input.value].bits = {fetch(input)};
    for (const Op& op : kernel_.body.ops) execute(op);
    auto grid = grids.begin();
    for (const ir::Stage& stage : program_.stages) {
      if (stage.is_grid()) {
        launch(*grid++, machine_[stage.parallel_op().operands[0]][0]);
      } else {
        for (const Op& op : stage.body.ops) execute(op);
      }
    }
  }

 private:
  std::uint64_t fetch(const ir::Input& input) {
    using Kind = ir::Input::Kind;
    const auto extent = [&] {
      const ir::BoundArgument& view = call_.arguments[input.index];
      return (view.repeats >> input.axis & 1) != 0 ? 1 : view.shape[input.axis];
    };
    const bool is_given = std::cmp_less(input.index, call_.arguments.size()) &&
                          call_.arguments[input.index].is_present;
    switch (input.kind) {
      case Kind::argument: return is_given ? call_.arguments[input.index].bits : 0;
      case Kind::dimension: return call_.dimensions[input.index];
      case Kind::extent: return is_given ? extent() : 0;
      case Kind::stride:
        if (!kernel_.parameters[input.index].is_erased)
          return is_given && extent() != 1 ? call_.arguments[input.index].strides[input.axis] : 0;
        [[fallthrough]];
      case Kind::merged_size: throw Error("scheduled IR is interpreted only on dense [*n] tensors");
      case Kind::slots: return machine_.addresses().allocate(-1, DType::u64, {program_.slots});
      case Kind::processors: return std::max(gpu_.processors, gpu_.claimed_processors);
      case Kind::is_last_member: return 1;
      default: return 0;
    }
  }

  void execute(const Op& op) {
    if (op.code == Opcode::scratch) return allocate_scratch(op);
    if (op.code != Opcode::each) return machine_.execute(op);
    std::vector<std::uint64_t> partials;
    machine_.execute_each(op, partials);
    const auto words = std::ssize(op.results);
    const auto chunks = words > 0 ? std::ssize(partials) / words : 0;
    partials.resize(partials.size() + words);
    for (std::ptrdiff_t i = 0; i < words; ++i) {
      machine_[op.results[i]].bits = {ir::join_chunks(op.combiners[i], kernel_.dtype(op.results[i]),
                                                      &partials[i], chunks, words)};
    }
  }

  void allocate_scratch(const Op& op) {
    std::vector<std::int64_t> shape;
    shape.reserve(op.operands.size());
    for (const Value size : op.operands)
      shape.push_back(static_cast<std::int64_t>(machine_[size][0]));
    const ir::Parameter& tensor = kernel_.parameters[op.parameter];
    machine_[tensor.value].bits = {
        machine_.addresses().allocate(op.parameter, tensor.type.dtype, std::move(shape))};
  }

  void launch(const Grid& grid, std::uint64_t programs) {
    const std::uint64_t blocks =
        grid.is_persistent() ? std::min<std::uint64_t>(programs, gpu_.processors) : programs;
    GridRun run{
        .grid = grid,
        .memory = machine_.addresses(),
        .definitions = definitions_in(grid.kernel, grid.kernel.body),
        .is_written = std::vector<bool>(kernel_.parameters.size()),
        .blocks = static_cast<std::uint32_t>(round_up(static_cast<int>(blocks), grid.cluster))};
    for (const ir::Input& input : grid.kernel.inputs)
      run.inputs.emplace_back(input.value, machine_[input.value][0]);
    walk(grid.kernel.body, [&](const Op& op) {
      if (op.code == Opcode::write || op.code == Opcode::store_async)
        run.is_written[op.parameter] = true;
    });
    for (std::uint32_t block = 0; block < run.blocks; block += grid.cluster)
      run_cluster(run, block, random_);
  }

  const ir::Program& program_;
  const ir::Kernel& kernel_;
  const ir::BoundMember& call_;
  SimulatedGpu gpu_;
  std::mt19937_64 random_;
  ir::Dependences dependences_;
  /// Lowering has removed every `print`.
  ir::PrintSink no_printing_;
  Machine machine_;
};

}  // namespace
}  // namespace interpreter

void interpret(const ir::Program& program, std::span<const Grid> grids, const ir::BoundMember& call,
               const SimulatedGpu& gpu) {
  interpreter::ProgramRun(program, call, gpu).run(grids);
}

}  // namespace kiln::codegen::cuda
