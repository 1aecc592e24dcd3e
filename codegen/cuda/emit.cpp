#include "codegen/cuda/emit.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "codegen/checks.hpp"
#include "codegen/cuda/atomics.hpp"
#include "codegen/cuda/each.hpp"
#include "codegen/cuda/expression.hpp"
#include "codegen/cuda/print/grid.hpp"
#include "codegen/cuda/schedule/describe.hpp"
#include "codegen/cuda/schedule/register_limit.hpp"
#include "codegen/cuda/schedule/schedule.hpp"
#include "ir/evaluate.hpp"
#include "ir/reduction.hpp"
#include "kiln/detail/internal_error.hpp"

namespace kiln::codegen::cuda {
namespace {

using ir::Op;
using ir::Value;

constexpr int scalar_threads = 256;

std::string_view device_header(std::string_view name) {
  static constexpr auto headers = std::to_array<std::pair<std::string_view, std::string_view>>({
#include "device_headers.inc"
  });
  for (const auto& [file, text] : headers) {
    if (file == name) return text;
  }
  throw detail::InternalError("no such device header");
}

bool is_address(const ir::Kernel& kernel, Value value) {
  using Kind = ir::Input::Kind;
  return std::any_of(kernel.inputs.begin(), kernel.inputs.end(), [&](const ir::Input& input) {
    if (input.value != value) return false;
    if (input.kind == Kind::argument) return kernel.parameters[input.index].is_tensor();
    return input.kind == Kind::slots || input.kind == Kind::partials ||
           input.kind == Kind::member_partials;
  });
}

class StageEmitter {
 public:
  StageEmitter(const ir::Program& program, const ir::Stage& stage, const Grid* grid, Launch& launch,
               detail::CodeWriter& out)
      : kernel_(program.kernel),
        is_list_(program.is_list),
        stage_(stage),
        grid_(grid),
        launch_(launch),
        out_(out),
        code_(grid != nullptr ? grid->kernel : kernel_, stage, out) {}

  void run() {
    if (grid_ == nullptr) choose_geometry();
    choose_capacity();
    declare_arguments();
    const int blocks = grid_ != nullptr ? least_resident_blocks(*grid_) : 0;
    out_.line("extern \"C\" __global__ void __launch_bounds__({}{})", launch_.threads,
              blocks > 0 ? fmt::format(", {}", blocks) : "");
    out_.open("{}(const __grid_constant__ {} arguments)", launch_.function, arguments_type());
    if (launch_.starts_early) out_.line("await_earlier_kernel();");
    if (launch_.takes_checking) stop_after_failure();
    unpack(stage_.shared_inputs, "arguments");
    if (stage_.is_parallel()) {
      emit_parallel();
    } else {
      emit_scalar();
    }
    out_.close();
  }

 private:
  [[nodiscard]] std::string arguments_type() const {
    return fmt::format("{}Arguments{}", stage_.has_checks() ? "Check" : "", stage_.number);
  }

  /// The threads of a block must agree, though another block may be failing just now. A grid's vote
  /// also shows ptxas that its warps stay whole.
  void stop_after_failure() {
    out_.line("if ({}(has_failed(arguments.checking))) return;",
              stage_.has_checks() || grid_ != nullptr ? "__syncthreads_or" : "");
  }

  void choose_geometry() {
    launch_.threads = stage_.totals.empty() ? scalar_threads : int{ir::reduction_width};
    launch_.words_per_chunk = partials_layout(kernel_, stage_).words;
    if (stage_.is_parallel()) {
      geometry_ = geometry_of(kernel_, stage_.parallel_op(), is_list_);
      launch_.threads = geometry_.threads;
      launch_.chunk = std::int64_t{geometry_.chunk()} * geometry_.turns;
    }
  }

  void choose_capacity() {
    if (grid_ != nullptr && !is_list_) return;
    // Maps round the parameter's size up to a multiple of their alignment.
    const std::size_t fixed = 8 * (launch_.shared.size() + 1) + sizeof(Checking) +
                              (launch_.maps.empty() ? 0 : tensor_map_bytes / 2);
    const std::size_t each = 4 + 8 * std::max<std::size_t>(launch_.member.size(), 1) +
                             tensor_map_bytes * launch_.maps.size();
    if (fixed + 2 * each > max_parameter_bytes) {
      ir::fail(kernel_.location, "a stage uses more uniform values than a GPU launch can carry");
    }
    if (is_list_) launch_.capacity = static_cast<int>((max_parameter_bytes - fixed) / each / 2 * 2);
  }

  void declare_fields(const std::vector<Value>& values) {
    for (const Value value : values) {
      out_.line("alignas(8) {} {};", is_address(kernel_, value) ? "char*" : code_.type(value),
                code_.name(value));
    }
  }

  void declare_arguments() {
    out_.line("");
    out_.open("struct {}", arguments_type());
    declare_tensor_maps(launch_, out_);
    if (launch_.takes_checking) out_.line("Checking checking;");
    declare_fields(stage_.shared_inputs);
    if (is_list_) {
      out_.line("alignas(8) int count;");
      if (launch_.is_persistent) out_.line("u32 programs;");
      out_.line("alignas(8) u32 first_block[{}];", launch_.capacity);
      out_.open("struct alignas(8)");
    }
    declare_fields(stage_.member_inputs);
    if (grid_ != nullptr) declare_counter(*grid_, out_);
    if (is_list_) out_.close(fmt::format(" members[{}];", launch_.capacity));
    out_.close(";");
    out_.line("");
  }

  void unpack(const std::vector<Value>& values, std::string_view from) {
    for (const Value value : values)
      out_.line("const auto {0} = {1}.{0};", code_.name(value), from);
  }

  void unpack_member() {
    unpack(stage_.member_inputs, is_list_ ? "arguments.members[member]" : "arguments");
  }

  void emit_parallel() {
    if (grid_ != nullptr && grid_->crosses_members()) return print_grid(*grid_, code_, out_);
    if (is_list_) {
      out_.line("const int member = member_of_block(arguments.first_block, arguments.count);");
    }

    unpack_member();
    if (grid_ != nullptr) return print_grid(*grid_, code_, out_);
    for (const Op& op : stage_.body.ops) {
      if (!is_stage(op)) code_.emit(op);
    }
    out_.line("const i64 chunk = blockIdx.x{};",
              is_list_ ? " - arguments.first_block[member]" : "");
    emit_each(kernel_, stage_, geometry_, code_, out_);
  }

  /// The stages before have pushed these out of L2, and the member's work reads them one by one.
  void prefetch_scalars() {
    for (const ir::Input& input : kernel_.inputs) {
      if (input.kind != ir::Input::Kind::argument ||
          std::ranges::count(stage_.shared_inputs, input.value) == 0) {
        continue;
      }
      const ir::Parameter& parameter = kernel_.parameters[input.index];
      if (!parameter.is_tensor() || parameter.is_erased || parameter.rank() > 0) continue;
      out_.line(R"(if (threadIdx.x == 0) asm volatile("prefetch.global.L2 [%0];" ::"l"({}));)",
                code_.name(input.value));
    }
  }

  /// Each thread is one accumulator of ir/reduction.hpp. The bandwidth of one processor limits
  /// this, so one pass reads all the totals' words.
  void join_chunks() {
    const auto [bytes, words] = partials_layout(kernel_, stage_);
    prefetch_scalars();
    for (const ir::Total& total : stage_.totals) {
      const DType dtype = kernel_.dtype(total.value);
      out_.line("{} {} = {};", name_of(dtype), code_.name(total.value),
                literal(identity_of(total.combiner, dtype)));
    }
    out_.open("_Pragma(\"unroll 8\") for (i64 chunk = threadIdx.x; chunk < {}; chunk += {})",
              code_.text(stage_.partial_count), ir::reduction_width);
    for (const ir::Total& total : stage_.totals) {
      const DType dtype = kernel_.dtype(total.value);
      out_.line("{0} = {1}({0}, read<{2}>({3} + chunk * {4} + {5}, 0, true));",
                code_.name(total.value), combiner(total.combiner, dtype), name_of(dtype),
                code_.text(stage_.partials), 8 * words, bytes * total.index);
    }
    out_.close();
    for (const ir::Total& total : stage_.totals) {
      out_.line("{0} = join_across_block<{1}>({0}, {2});", code_.name(total.value),
                ir::reduction_width, combiner(total.combiner, kernel_.dtype(total.value)));
    }
  }

  void emit_scalar() {
    if (!stage_.totals.empty()) join_chunks();
    const bool last_goes_alone = is_list_ && stage_.writes_shared;
    if (last_goes_alone) {
      out_.open("for (int alone = 0; alone < 2; ++alone, __syncthreads())");
      out_.line(
          "const int first = alone * (arguments.count - 1), end = arguments.count - 1 + alone;");
    } else {
      out_.line("const int first = 0, end = {};", is_list_ ? "arguments.count" : "1");
    }
    out_.open("for (int member = first + threadIdx.x; member < end; member += {})",
              launch_.threads);
    unpack_member();
    code_.emit(stage_.body);
    out_.close();
    if (last_goes_alone) out_.close();
  }

  const ir::Kernel& kernel_;
  bool is_list_;
  const ir::Stage& stage_;
  /// Null unless the stage is a grid.
  const Grid* grid_;
  EachGeometry geometry_;
  Launch& launch_;
  detail::CodeWriter& out_;
  Statements code_;
};

bool reduces(const ir::Stage& stage) {
  return stage.words_per_chunk > 0 || (stage.is_parallel() && stage.parallel_op().block_size > 0);
}

bool has_quarters(const ir::Kernel& kernel, const Op& op) {
  const auto is_quarter = [&](Value value) { return ir::is_quarter(kernel.dtype(value)); };
  bool found = std::ranges::any_of(op.results, is_quarter);
  for_each_use(op, [&](Value value) { found |= is_quarter(value); });
  return found;
}

}  // namespace

std::string emit(const ir::Program& program, Plan& plan, std::vector<GridReport>& reports) {
  detail::CodeWriter out;
  out.verbatim(device_header("scalar.cuh"));
  out.verbatim(device_header("each.cuh"));
  if (std::ranges::any_of(program.stages, reduces)) {
    out.verbatim(device_header("reduce.cuh"));
  }
  std::set<std::string_view> included;
  const auto include = [&](std::string_view header) {
    if (included.insert(header).second)
      out.verbatim(fmt::format("#line 1 \"{}\"\n{}", header, device_header(header)));
  };
  std::set<std::string> helpers;
  // In a list, the binary of other members may check what this one does not.
  bool takes_checking = program.is_list;
  std::map<std::size_t, Grid> grids;
  for (std::size_t i = 0; i < program.stages.size(); ++i) {
    const ir::Stage& stage = program.stages[i];
    plan.launches[i].takes_checking = takes_checking |= stage.has_checks();
    if (takes_checking) include("checks.cuh");
    walk(stage.body, [&](const Op& op) {
      if (needs_atomics_header(program.kernel, op)) include("atomics.cuh");
      if (has_quarters(program.kernel, op)) include("quarters.cuh");
    });
    Launch& launch = plan.launches[i];
    if (stage.repetition) {
      repeat_launch(plan.launches[stage.repetition->original], launch);
      if (stage.is_grid())
        describe_launch(grids.at(stage.repetition->original), stage, plan, launch);
      continue;
    }
    if (!stage.is_grid()) {
      if (stage.is_parallel() &&
          geometry_of(program.kernel, stage.parallel_op(), program.is_list).turns > 1) {
        include("turns.cuh");
      }
      StageEmitter(program, stage, nullptr, launch, out).run();
      continue;
    }
    const Grid& grid = grids.emplace(i, schedule(program, stage)).first->second;
    describe_launch(grid, stage, plan, launch);
    reports.emplace_back(report_on(grid)).function = launch.function;
    for (const std::string_view header : headers_of(grid)) include(header);
    declare_helpers(grid, helpers, out);
    ir::Stage scheduled = stage;
    scheduled.body = grid.kernel.body;
    StageEmitter(program, scheduled, &grid, launch, out).run();
  }
  return out.take();
}

std::string scheduled_text(const ir::Program& program) {
  std::string text;
  for (const ir::Stage& stage : program.stages) {
    if (!stage.is_grid() || stage.repetition) continue;
    text += fmt::format("{}// The grid at line {}\n{}", text.empty() ? "" : "\n",
                        stage.parallel_op().location.line, to_text(schedule(program, stage)));
  }
  return text;
}

}  // namespace kiln::codegen::cuda
