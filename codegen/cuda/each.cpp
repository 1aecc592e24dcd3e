#include "codegen/cuda/each.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "codegen/cuda/expression.hpp"
#include "codegen/cuda/lookups.hpp"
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
  EachEmitter(const ir::Kernel& kernel, const ir::Stage& stage, const EachGeometry& geometry,
              Statements& statements, detail::CodeWriter& out)
      : kernel_(kernel),
        stage_(stage),
        each_(stage.parallel_op()),
        geometry_(geometry),
        dependences_(kernel, stage.body),
        code_(statements),
        out_(out) {}

  void run() {
    const ir::Block& body = each_.blocks[0];
    const bool takes_turns = geometry_.turns > 1;
    std::vector<Lookup> lookups = find_lookups(kernel_, each_);
    std::erase_if(lookups, [&](const Lookup& lookup) {
      return !takes_turns || !dependences_[lookup.byte].on(ir::Dependence::element);
    });
    for (const Lookup& lookup : lookups) fill_table(lookup);
    for (const Value term : body.yields) {
      parts_.push_back(code_.fresh_name("parts"));
      out_.line("__shared__ {} {}[{}];", code_.type(term), parts_.back(),
                geometry_.turns * warps());
    }
    code_.mark(each_.location);
    std::string where = "chunk, " + code_.text(each_.operands[0]);
    if (takes_turns) {
      out_.line("const Span span = span_of<{}>({});", geometry_.turns * geometry_.chunk(), where);
      where = "span, turn";
      out_.line("int turn = 0;");
      out_.open("_Pragma(\"unroll 1\") for (; turn * {} < span.room; ++turn)", geometry_.chunk());
    }
    out_.line("const Lanes lanes = lanes_of<{}, {}, {}>({}, {});", geometry_.lanes,
              geometry_.threads, joins_lanes(each_), where, alignment_test());
    code_.bind(body.arguments[0], "element(lanes, lane)");
    if (each_.block_size > 0) {
      code_.bind(body.arguments[1],
                 fmt::format("i64(u64(element(lanes, lane)) / {})", each_.block_size));
      // Outside the loops over lanes, the first speaks for all.
      out_.line("[[maybe_unused]] constexpr int lane = 0;");
    }
    // A byte may be needed some phases after the last operation that names it.
    for (const Lookup& lookup : lookups) code_.declare(lookup.byte, geometry_.lanes);
    emit(body);
    leave_parts(takes_turns ? fmt::format("turn * {} + ", warps()) : "");
    if (takes_turns) out_.close();
    write_totals(takes_turns ? "turn" : "1");
  }

 private:
  [[nodiscard]] int warps() const { return geometry_.threads / 32; }

  void fill_table(const Lookup& lookup) {
    const Value entry = lookup.read->result();
    const std::string table = code_.fresh_name("table");
    out_.line("__shared__ {} {}[256];", code_.type(entry), table);
    out_.open("UNROLL for (int first = 0; first < 256; first += {})", geometry_.threads);
    Statements inner = code_;
    out_.line("const u8 {} = first + threadIdx.x;", inner.name(lookup.byte));
    for (const Op* op : lookup.steps) inner.emit(*op);
    inner.emit(*lookup.read);
    out_.line("{}[{}] = {};", table, inner.name(lookup.byte), inner.text(entry));
    out_.close();
    code_.mark(lookup.read->location);
    out_.line("__syncthreads();");
    code_.read_from_table(entry, table, lookup.byte);
  }

  /// Each warp joins its own lanes, so that none waits for another until all turns are over.
  void leave_parts(const std::string& first) {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      const Value term = each_.blocks[0].yields[i];
      const std::string array = code_.fresh_name("total");
      out_.line("{} {}[{}];", code_.type(term), array, geometry_.lanes);
      join(array, term, each_.combiners[i], std::int64_t{32} * geometry_.lanes);
      out_.line("if (threadIdx.x % 32 == 0) {}[{}threadIdx.x / 32] = {}[0];", parts_[i], first,
                array);
    }
  }

  void write_totals(std::string_view chunks) {
    if (parts_.empty()) return;
    const auto [bytes, words] = partials_layout(kernel_, stage_);
    out_.line("__syncthreads();");
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      out_.line("write_totals<{}>({} + chunk * {} + {}, {}, {}, {}, {});", warps(),
                code_.text(stage_.partials), geometry_.turns * 8 * words, i * bytes, 8 * words,
                chunks, parts_[i], combiner(each_.combiners[i], kernel_.dtype(each_.results[i])));
    }
  }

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
    // Most lanes skip the store of a block's value, and a test of their own would part their work.
    const auto is_tested_alone = [&](const Op& op) {
      return each_.block_size > 0 && op.code == Opcode::write && op.results.empty();
    };
    if (std::ranges::any_of(phase.per_lane, [&](const Op* op) {
          return !is_tested_alone(*op) &&
                 contains(*op, [&](const Op& inner) { return needs_live_lane(inner); });
        })) {
      out_.line("if (!is_live(lanes, lane)) continue;");
    }
    for (const Op* op : phase.per_lane) {
      if (is_tested_alone(*op)) out_.open("if (is_live(lanes, lane))");
      code_.emit(*op);
      if (is_tested_alone(*op)) out_.close();
    }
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
    if (geometry_.turns > 1) prefetch_next(reads);
    out_.reopen("else");
    open_live_lanes();
    for (const Op* op : reads) code_.emit(*op);
    out_.close();
    for (const auto& [read, name] : words) out_.line("{} = pack({});", name, code_.name(read));
    out_.close();
    for (const auto& [read, name] : words) out_.line("unpack({}, {});", code_.name(read), name);
  }

  void prefetch_next(std::span<const Op* const> reads) {
    out_.open("if ((turn + 2) * {} <= span.room)", geometry_.chunk());
    for (const Op* op : reads) {
      out_.line("prefetch_next<{}, {}, {}>({}, lanes);", code_.type(op->result()), geometry_.lanes,
                geometry_.threads, code_.text(op->operands[0]));
    }
    out_.close();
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
  /// For each total, the array in shared memory that has each warp's part of each turn.
  std::vector<std::string> parts_;
};

}  // namespace

// A thread moves 16 bytes of the narrowest stream, or 8 of a stream of bytes beside one of words. A
// join, or a branch before its streams, costs it the same however many lanes it has, so there it
// takes more: most of all if it only reads, since memory then idles while it joins.
//
// Such a stage has no time to spare, and in a list a block must also find its member. So there it
// takes several chunks, each of which is on its way while it works on the one before.
EachGeometry geometry_of(const ir::Kernel& kernel, const Op& each, bool is_list) {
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
  const bool reduces = !each.results.empty() ||
                       contains(each, [](const Op& op) { return is_block_reduction(op.code); });
  return {.threads = joins_lanes(each) ? static_cast<int>(ir::reduction_chunk) / lanes : 256,
          .lanes = lanes,
          .turns = is_list && widest > 0 && (reduces || branches) ? 4 : 1};
}

PartialsLayout partials_layout(const ir::Kernel& kernel, const ir::Stage& stage) {
  std::vector<Value> totals;
  for (const ir::Total& total : stage.totals) totals.push_back(total.value);
  if (stage.is_parallel()) totals = stage.parallel_op().results;
  int bytes = 0;
  for (const Value total : totals)
    bytes = std::max(bytes, static_cast<int>(size_of(kernel.dtype(total))));
  return {bytes, (static_cast<int>(totals.size()) * bytes + 7) / 8};
}

void emit_each(const ir::Kernel& kernel, const ir::Stage& stage, const EachGeometry& geometry,
               Statements& statements, detail::CodeWriter& out) {
  EachEmitter(kernel, stage, geometry, statements, out).run();
}

}  // namespace kiln::codegen::cuda
