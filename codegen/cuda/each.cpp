#include "codegen/cuda/each.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "codegen/cuda/expression.hpp"
#include "codegen/phases.hpp"
#include "ir/evaluate.hpp"
#include "ir/reduction.hpp"

namespace kiln::codegen::cuda {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

bool joins_lanes(const Op& each) { return each.block_size > 0 || !each.results.empty(); }

/// The address of each stream, with the size of its elements.
std::map<Value, int> streams_of(const ir::Kernel& kernel, const Op& each) {
  std::map<Value, int> streams;
  walk(each.blocks[0], [&](const Op& op) {
    if (!is_stream(op)) return;
    streams[op.operands[0]] = static_cast<int>(size_of(kernel.parameters[op.parameter].type.dtype));
  });
  return streams;
}

class EachEmitter {
 public:
  EachEmitter(const ir::Kernel& kernel, const ir::Stage& stage, Statements& statements,
              detail::CodeWriter& out)
      : kernel_(kernel),
        stage_(stage),
        each_(stage.parallel_op()),
        geometry_(geometry_of(kernel, each_)),
        dependences_(kernel, stage.body),
        code_(statements),
        out_(out) {}

  void run() {
    const ir::Block& body = each_.blocks[0];
    code_.mark(each_.location);
    out_.line("const Lanes lanes = lanes_of<{}, {}, {}>(chunk, {}, {});", geometry_.lanes,
              geometry_.threads, joins_lanes(each_), code_.text(each_.operands[0]),
              alignment_test());
    code_.bind(body.arguments[0], "element(lanes, lane)");
    if (each_.block_size > 0) {
      code_.bind(body.arguments[1],
                 fmt::format("i64(u64(element(lanes, lane)) / {})", each_.block_size));
      // Outside the loops over lanes, the first speaks for all.
      out_.line("[[maybe_unused]] constexpr int lane = 0;");
    }
    emit(body);
    for (std::size_t i = 0; i < body.yields.size(); ++i) {
      const std::string array = code_.fresh_name("total");
      out_.line("{} {}[{}];", code_.type(body.yields[i]), array, geometry_.lanes);
      join(array, body.yields[i], each_.combiners[i], ir::reduction_chunk);
      out_.line("write({} + 8 * (chunk * {} + {}), 0, threadIdx.x == 0, {}[0]);",
                code_.text(stage_.partials), body.yields.size(), i, array);
    }
  }

 private:
  std::string alignment_test() {
    std::vector<std::string> remainders;
    for (const auto& [address, size] : streams_of(kernel_, each_)) {
      remainders.push_back(
          fmt::format("u64({}) % {}", code_.text(address), std::min(16, size * geometry_.lanes)));
    }
    return remainders.empty() ? "false" : fmt::format("({}) == 0", fmt::join(remainders, " | "));
  }

  void open_lanes() { out_.open("UNROLL for (int lane = 0; lane < {}; ++lane)", geometry_.lanes); }

  /// The function that does it for all the lanes at less cost than one by one, or nothing. Roots
  /// and quotients share a test of their operands' range, and 8-bit floats are rounded in pairs.
  [[nodiscard]] std::string function_of_lanes(const Op& op) const {
    if (!is_arithmetic(op.code) || !dependences_[op.result()].on(ir::Dependence::element))
      return {};
    if (rounds_to_quarter(kernel_, op)) return fmt::format("nearest_{}", code_.type(op.result()));
    if (kernel_.dtype(op.result()) != DType::f32) return {};
    if (op.code == Opcode::sqrt) return "square_roots";
    return op.code == Opcode::divide ? "quotients" : "";
  }

  void emit(const ir::Block& block) {
    const auto is_collective = [&](const Op& op) {
      return is_stream(op) || is_block_reduction(op.code) || op.code == Opcode::barrier ||
             !function_of_lanes(op).empty();
    };
    std::vector<const Op*> streams;
    for (Phase& phase : split_into_phases(block, dependences_, is_collective)) {
      for (const Op* op : phase.uniform) code_.emit(*op);
      if (each_.block_size >= geometry_.lanes) emit_for_block(phase);
      if (!phase.per_lane.empty()) emit_streams(std::exchange(streams, {}));
      emit_lanes(phase);
      if (phase.collective != nullptr && is_stream(*phase.collective)) {
        streams.push_back(phase.collective);
        continue;
      }
      emit_streams(std::exchange(streams, {}));
      if (phase.collective != nullptr) emit_collective(*phase.collective);
    }
  }

  /// A thread's lanes lie in one block, so what is the same for a block leaves their loop.
  void emit_for_block(Phase& phase) {
    std::set<Value> of_lanes;
    std::vector<const Op*> rest;
    for (const Op* op : phase.per_lane) {
      const bool is_shared =
          op->blocks.empty() && !needs_live_lane(*op) &&
          !dependences_[op->result()].on(ir::Dependence::element) &&
          std::ranges::none_of(op->operands, [&](Value value) { return of_lanes.contains(value); });
      if (is_shared) {
        code_.declare(op->result(), 0);
        code_.emit(*op);
      } else {
        of_lanes.insert(op->results.begin(), op->results.end());
        rest.push_back(op);
      }
    }
    phase.per_lane = std::move(rest);
  }

  /// Arithmetic on a dead lane's zeros harms nothing, nor does a read whose index is checked. Both
  /// are cheaper than a test.
  [[nodiscard]] bool needs_live_lane(const Op& op) const {
    if (op.code == Opcode::read)
      return op.parameter < 0 || kernel_.parameters[op.parameter].is_erased;
    return !is_arithmetic(op.code) && op.code != Opcode::branch;
  }

  void emit_lanes(const Phase& phase) {
    if (phase.per_lane.empty()) return;
    for (const Value value : phase.escaping) code_.declare(value, geometry_.lanes);
    open_lanes();
    if (std::any_of(phase.per_lane.begin(), phase.per_lane.end(), [&](const Op* op) {
          return contains(*op, [&](const Op& inner) { return needs_live_lane(inner); });
        })) {
      out_.line("if (!is_live(lanes, lane)) continue;");
    }
    for (const Op* op : phase.per_lane) code_.emit(*op);
    out_.close();
  }

  /// Neighbouring accesses share one test, so that their loads are in flight together.
  void emit_streams(const std::vector<const Op*>& streams) {
    // A write may store what a read gives, so the writes wait for the reads to leave their words.
    const auto is_read = [](const Op* op) { return op->code == Opcode::stream_read; };
    for (auto first = streams.begin(); first != streams.end();) {
      const auto end = std::find_if(first, streams.end(),
                                    [&](const Op* op) { return is_read(op) != is_read(*first); });
      if (is_read(*first)) {
        emit_reads({first, end});
      } else {
        emit_writes({first, end});
      }
      first = end;
    }
  }

  [[nodiscard]] bool is_narrow(Value value) const { return size_of(kernel_.dtype(value)) < 4; }

  void open_live_lanes() {
    open_lanes();
    out_.line("if (!is_live(lanes, lane)) continue;");
  }

  void emit_reads(std::span<const Op* const> reads) {
    std::map<Value, std::string> words;
    for (const Op* op : reads) {
      const Value read = op->result();
      code_.declare(read, geometry_.lanes);
      if (!is_narrow(read)) continue;
      words[read] = code_.fresh_name("words");
      out_.line("Words<{}, {}> {};", code_.type(read), geometry_.lanes, words[read]);
    }
    out_.open("if (lanes.is_packed)");
    for (const Op* op : reads) {
      const Value read = op->result();
      const std::string address = code_.text(op->operands[0]);
      code_.mark(op->location);
      if (is_narrow(read)) {
        out_.line("{} = read_words<{}, {}>({}, lanes);", words[read], code_.type(read),
                  geometry_.lanes, address);
      } else {
        out_.line("read_packed({}, {}, lanes);", code_.name(read), address);
      }
    }
    out_.reopen("else");
    open_live_lanes();
    for (const Op* op : reads) code_.emit(*op);
    out_.close();
    for (const auto& [read, name] : words) out_.line("{} = pack({});", name, code_.name(read));
    out_.close();
    for (const auto& [read, name] : words) out_.line("unpack({}, {});", code_.name(read), name);
  }

  void emit_writes(std::span<const Op* const> writes) {
    // For each write, its array of lanes or its words.
    std::vector<std::string> sources;
    for (const Op* op : writes) {
      sources.push_back(array_of(op->operands[1]));
      if (!is_narrow(op->operands[1])) continue;
      const std::string array = std::exchange(sources.back(), code_.fresh_name("words"));
      out_.line("const auto {} = pack({});", sources.back(), array);
    }
    out_.open("if (lanes.is_packed)");
    for (std::size_t i = 0; i < writes.size(); ++i) {
      const Value value = writes[i]->operands[1];
      const std::string address = code_.text(writes[i]->operands[0]);
      code_.mark(writes[i]->location);
      if (is_narrow(value)) {
        out_.line("write_words<{}, {}>({}, lanes, {});", code_.type(value), geometry_.lanes,
                  address, sources[i]);
      } else {
        out_.line("write_packed({}, lanes, {});", address, sources[i]);
      }
    }
    out_.reopen("else");
    for (std::size_t i = 0; i < writes.size(); ++i) {
      if (!is_narrow(writes[i]->operands[1])) continue;
      const std::string words = std::exchange(sources[i], code_.fresh_name("unpacked"));
      out_.line("{} {}[{}];", code_.type(writes[i]->operands[1]), sources[i], geometry_.lanes);
      out_.line("unpack({}, {});", sources[i], words);
    }
    open_live_lanes();
    for (std::size_t i = 0; i < writes.size(); ++i) {
      code_.mark(writes[i]->location);
      out_.line("write({}, element(lanes, lane), true, {}[lane]);",
                code_.text(writes[i]->operands[0]), sources[i]);
    }
    out_.close();
    out_.close();
  }

  std::string array_of(Value value) {
    if (code_.is_array(value)) return code_.name(value);
    std::string array = code_.fresh_name("spread");
    out_.line("{} {}[{}];", code_.type(value), array, geometry_.lanes);
    open_lanes();
    out_.line("{}[lane] = {};", array, code_.text(value));
    out_.close();
    return array;
  }

  void emit_collective(const Op& op) {
    if (op.code == Opcode::barrier)
      return out_.line("__sync{}();",
                       each_.block_size <= 32 * geometry_.lanes ? "warp" : "threads");
    if (is_block_reduction(op.code)) {
      code_.declare(op.result(), geometry_.lanes);
      code_.mark(op.location);
      return join(code_.name(op.result()), op.operands[0], combiner_of(op.code), each_.block_size);
    }
    if (const std::string function = function_of_lanes(op); !function.empty()) {
      std::vector<std::string> arrays;
      for (const Value operand : op.operands) arrays.push_back(array_of(operand));
      code_.declare(op.result(), geometry_.lanes);
      code_.mark(op.location);
      return out_.line("{}({}, {});", function, code_.name(op.result()), fmt::join(arrays, ", "));
    }
    code_.emit_control(
        op, {[&](const ir::Block& block) { emit(block); },
             [&](Value value) { return dependences_[value].is_uniform() ? 0 : geometry_.lanes; }});
  }

  void join(const std::string& array, Value value, Opcode how, std::int64_t size) {
    const DType dtype = kernel_.dtype(value);
    open_lanes();
    out_.line("{}[lane] = {};", array, code_.text(value));
    out_.close();
    out_.open("if (!lanes.is_packed)");
    open_lanes();
    out_.line("if (!is_live(lanes, lane)) {}[lane] = {};", array, literal(identity_of(how, dtype)));
    out_.close();
    out_.close();
    out_.line("join_in_pairs<{}>({}, {});", size, array, combiner(how, dtype));
  }

  const ir::Kernel& kernel_;
  const ir::Stage& stage_;
  const Op& each_;
  EachGeometry geometry_;
  ir::Dependences dependences_;
  Statements& code_;
  detail::CodeWriter& out_;
};

}  // namespace

// A thread moves 16 bytes of the narrowest stream, or 8 of a stream of bytes beside one of words. A
// join, or a branch before its streams, costs it the same however many lanes it has, so there it
// takes more: most of all if it only reads, since memory then idles while it joins.
EachGeometry geometry_of(const ir::Kernel& kernel, const Op& each) {
  const bool branches = std::ranges::any_of(each.blocks[0].ops, [](const Op& op) {
    return !op.blocks.empty() && contains(op, ir::is_stream);
  });
  int lanes = joins_lanes(each) || branches ? 8 : 4;
  int widest = 0;
  bool has_bytes = false;
  for (const auto& [address, size] : streams_of(kernel, each)) {
    if (size < 4) lanes = 8;
    widest = std::max(widest, size);
    has_bytes |= size == 1;
  }
  if (has_bytes && widest <= 2) lanes = 16;
  const bool writes = contains(each, [](const Op& op) {
    return op.code == Opcode::stream_write || op.code == Opcode::write;
  });
  if (!writes && widest > 0 && joins_lanes(each)) lanes = 64 / std::max(widest, 2);
  // A lane's checks branch, so the next one's gathers would wait for them.
  if (!writes && widest == 0 && !joins_lanes(each)) lanes = 1;
  return {joins_lanes(each) ? static_cast<int>(ir::reduction_chunk) / lanes : 256, lanes};
}

void emit_each(const ir::Kernel& kernel, const ir::Stage& stage, Statements& statements,
               detail::CodeWriter& out) {
  EachEmitter(kernel, stage, statements, out).run();
}

}  // namespace kiln::codegen::cuda
