#include "codegen/cpu/each.hpp"

#include <bit>
#include <utility>

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/polling.hpp"
#include "codegen/phases.hpp"
#include "ir/evaluate.hpp"
#include "ir/reduction.hpp"

namespace kiln::codegen::cpu {
namespace {

using ir::Op;
using ir::Opcode;
using ir::Value;

constexpr std::int64_t chunk_size = ir::reduction_chunk;

bool is_collective(const Op& op) {
  return is_block_reduction(op.code) || op.code == Opcode::barrier;
}

/// A value that outlives a phase: one element for each of the chunk's, or a scalar if uniform.
struct Place {
  Type type;
  std::int64_t offset = 0;
};

class EachEmitter {
 public:
  EachEmitter(const ir::Stage& stage, const ir::Dependences& dependences, Statements& statements,
              Function& function, int lanes)
      : stage_(stage),
        each_(stage.parallel_op()),
        dependences_(dependences),
        code_(statements),
        f_(function),
        lanes_(lanes) {}

  std::int64_t run() {
    const ir::Block& body = each_.blocks[0];
    code_.bind(body.arguments[0],
               [this] { return lanes_from(f_.binary("add", start_, position_)); });
    if (each_.block_size > 0) {
      code_.bind(body.arguments[1], [this, element = body.arguments[0]] {
        const int shift = std::countr_zero(static_cast<std::uint64_t>(each_.block_size));
        return f_.binary("lshr", code_.get(element), integer(shift, {DType::i64, lanes_}));
      });
    }
    const Operand count = code_.get(each_.operands[0]);
    f_.count({{DType::i64}, "%first"}, {{DType::i64}, "%end"}, 1, [&](const Operand& chunk) {
      start_ = f_.binary("mul", chunk, integer(chunk_size));
      size_ = f_.intrinsic("smin", {f_.binary("sub", count, start_), integer(chunk_size)});
      emit(body);
      leave_partials(chunk);
      poll(f_, code_.kernel(), body, chunk_size);
    });
    return local_bytes_;
  }

 private:
  Operand lanes_from(const Operand& first) {
    return f_.binary("add", f_.splat(first, lanes_),
                     sequence({DType::i64, lanes_}, [](int i) { return i; }));
  }

  Operand live_lanes() {
    return f_.compare("icmp slt", lanes_from(position_), f_.splat(size_, lanes_));
  }

  Place allocate(Type type) {
    const std::int64_t bytes =
        type.lanes == 0 ? 64 : chunk_size * static_cast<int>(size_of(type.dtype));
    return {type, std::exchange(local_bytes_, local_bytes_ + bytes)};
  }

  std::string pointer(const Place& place, const Operand& element) {
    const std::string base = advance(f_, "%local", DType::u8, integer(place.offset));
    return place.type.lanes == 0 ? base : advance(f_, base, place.type.dtype, element);
  }

  void save(const Place& place, const Operand& value) {
    store(f_, f_.splat(value, place.type.lanes), pointer(place, position_));
  }
  Operand fetch(const Place& place) { return load(f_, place.type, pointer(place, position_)); }

  void keep_in(Value value, const Place& place) {
    code_.bind(value, [this, place] { return fetch(place); });
  }

  /// Every vector that holds a live element, with no mask.
  void for_vectors(const Operand& end, const std::function<void()>& body) {
    f_.count(integer(0), end, lanes_, [&](const Operand& position) {
      position_ = position;
      body();
    });
  }

  void emit(const ir::Block& block) {
    for (const Phase& phase : split_into_phases(block, dependences_, is_collective)) {
      for (const Op* op : phase.uniform) code_.emit(*op);
      if (!phase.per_lane.empty()) emit_lanes(phase);
      if (phase.collective == nullptr) continue;
      const Op& op = *phase.collective;
      if (is_block_reduction(op.code)) emit_block_reduction(op);
      if (!op.blocks.empty()) emit_control(op);
    }
  }

  void emit_lanes(const Phase& phase) {
    std::vector<Place> places;
    places.reserve(phase.escaping.size());
    for (const Value value : phase.escaping) places.push_back(allocate(code_.type(value)));
    const auto body = [&](const Mask& mask) {
      code_.focus(f_.binary("add", start_, position_), mask);
      for (const Op* op : phase.per_lane) code_.emit(*op);
      for (std::size_t i = 0; i < places.size(); ++i) save(places[i], code_.get(phase.escaping[i]));
    };
    const Operand whole = f_.binary("and", size_, integer(-lanes_));
    for_vectors(whole, [&] { body({}); });
    position_ = whole;
    f_.when(f_.compare("icmp slt", whole, size_), [&] { body(live_lanes()); });
    for (std::size_t i = 0; i < places.size(); ++i) keep_in(phase.escaping[i], places[i]);
  }

  /// All are read before any is written, since a loop may swap its variables.
  void assign(const std::vector<Place>& places, std::span<const Value> sources) {
    const auto copy = [&](bool vectors) {
      std::vector<std::pair<const Place*, Operand>> pending;
      for (std::size_t i = 0; i < places.size(); ++i) {
        if ((places[i].type.lanes > 0) == vectors)
          pending.emplace_back(&places[i], code_.get(sources[i]));
      }
      for (const auto& [place, value] : pending) save(*place, value);
    };
    for_vectors(size_, [&] { copy(true); });
    copy(false);
  }

  void emit_control(const Op& op) {
    std::vector<Place> places;
    places.reserve(op.results.size());
    for (const Value result : op.results) places.push_back(allocate(code_.type(result)));
    const auto run = [&](const ir::Block& block) {
      emit(block);
      assign(places, block.yields);
    };
    const ir::Block& first = op.blocks[0];
    if (op.code == Opcode::branch) {
      f_.when(code_.get(op.operands[0]), [&] { run(first); }, [&] { run(op.blocks[1]); });
    } else {
      assign(places, std::span(op.operands).subspan(2));
      for (std::size_t i = 0; i < places.size(); ++i) keep_in(first.arguments[i + 1], places[i]);
      const Variable index = f_.variable(code_.type(first.arguments[0]));
      const Operand end = code_.get(op.operands[1]);
      f_.set(index, code_.get(op.operands[0]));
      const auto goes_on = [&] {
        const Operand below = arithmetic(f_, Opcode::less, {f_.get(index), end}, DType::boolean);
        return op.is_while ? f_.binary("and", below, fetch(places[0])) : below;
      };
      f_.repeat(goes_on, [&] {
        code_.bind(first.arguments[0], f_.get(index));
        run(first);
        f_.set(index, f_.binary("add", f_.get(index), integer(1, index.type)));
        poll(f_, code_.kernel(), first, chunk_size);
      });
    }
    for (std::size_t i = 0; i < places.size(); ++i) keep_in(op.results[i], places[i]);
  }

  /// Leaves the result of each run of `size` elements, side by side, in the place returned.
  Place join_in_pairs(Value value, Opcode how, std::int64_t size) {
    const Type type{code_.type(value).dtype, lanes_};
    const Place place = allocate(type);
    const Operand identity = constant(identity_of(how, type.dtype), lanes_);
    for_vectors(integer(chunk_size),
                [&] { save(place, f_.select(live_lanes(), code_.get_vector(value), identity)); });
    for (std::int64_t joined = 2; joined <= size; joined *= 2) {
      for_vectors(integer(chunk_size / joined), [&] {
        const Operand from = f_.binary("shl", position_, integer(1));
        const Operand pairs = load(f_, {type.dtype, 2 * lanes_}, pointer(place, from));
        const auto half = [&](int odd) {
          return f_.shuffle(pairs, pairs,
                            sequence({DType::i32, lanes_}, [&](int i) { return 2 * i + odd; }));
        };
        save(place, arithmetic(f_, how, {half(0), half(1)}, type.dtype));
      });
    }
    return place;
  }

  void emit_block_reduction(const Op& op) {
    f_.mark(op.location);
    const std::int64_t size = each_.block_size;
    const Place totals = join_in_pairs(op.operands[0], combiner_of(op.code), size);
    code_.bind(op.result(), [this, totals, size] {
      const Operand block = f_.binary("udiv", position_, integer(size));
      const Operand nearby = load(f_, totals.type, pointer(totals, block));
      return f_.shuffle(nearby, nearby,
                        sequence({DType::i32, lanes_}, [&](int i) { return i / size; }));
    });
  }

  void leave_partials(const Operand& chunk) {
    const std::vector<Value>& yields = each_.blocks[0].yields;
    for (std::size_t i = 0; i < yields.size(); ++i) {
      const Place total = join_in_pairs(yields[i], each_.combiners[i], chunk_size);
      const Operand word =
          f_.binary("add", f_.binary("mul", chunk, integer(yields.size())), integer(i));
      store(f_, load(f_, {total.type.dtype}, pointer(total, integer(0))),
            pointer_to(f_, code_.get(stage_.partials), DType::u64, word));
    }
  }

  const ir::Stage& stage_;
  const Op& each_;
  const ir::Dependences& dependences_;
  Statements& code_;
  Function& f_;
  int lanes_;
  /// The chunk's first element, its size, and the current vector's place within it.
  Operand start_, size_, position_;
  std::int64_t local_bytes_ = 0;
};

}  // namespace

std::int64_t emit_each(const ir::Stage& stage, const ir::Dependences& dependences,
                       Statements& statements, Function& function, int lanes) {
  return EachEmitter(stage, dependences, statements, function, lanes).run();
}

}  // namespace kiln::codegen::cpu
