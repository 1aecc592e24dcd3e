#include <concepts>
#include <cstring>
#include <type_traits>

#include "codegen/plan.hpp"
#include "kiln/error.hpp"

namespace kiln::codegen {
namespace {

template <typename T, typename Plain>
concept Is = std::same_as<std::remove_const_t<T>, Plain>;

// Each struct lists its fields once, for both directions.
void fields(auto& io, Is<ir::Input> auto& x) { io(x.value, x.kind, x.index, x.axis); }
void fields(auto& io, Is<Instruction> auto& x) {
  io(x.code, x.operand_dtype, x.result_dtype, x.result, x.a, x.b, x.c, x.literal);
}
void fields(auto& io, Is<Requirement> auto& x) { io(x.format, x.values, x.dtypes); }
void fields(auto& io, Is<HostProgram> auto& x) {
  io(x.registers, x.inputs, x.instructions, x.requirements);
}
void fields(auto& io, Is<ScratchPlan> auto& x) {
  io(x.address, x.dtype, x.extents, x.first, x.last);
}
void fields(auto& io, Is<TotalPlan> auto& x) { io(x.combiner, x.dtype); }
void fields(auto& io, Is<TensorMapPlan> auto& x) {
  io(x.address, x.dtype, x.extents, x.strides, x.box, x.is_read);
}
void fields(auto& io, Is<Launch> auto& x) {
  io(x.function, x.number, x.shared, x.member, x.count, x.chunk, x.words_per_chunk, x.totals,
     x.partials, x.partial_count, x.threads, x.capacity, x.local_bytes, x.maps, x.cluster_size,
     x.blocks_of_item, x.is_persistent, x.occupancy, x.has_counter, x.starts_early, x.checks,
     x.takes_checking, x.spans_list);
}
void fields(auto& io, Is<Plan> auto& x) {
  io(x.host, x.computed, x.inputs, x.scratch, x.slots, x.launches, x.uses_amx);
}

struct Writer {
  std::string bytes;

  void operator()(const auto&... parts) { (write(parts), ...); }

  template <typename T>
  void write(const T& part) {
    if constexpr (std::is_scalar_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&part), sizeof part);
    } else if constexpr (requires { part.size(); }) {
      write(part.size());
      for (const auto& item : part) write(item);
    } else {
      fields(*this, part);
    }
  }
};

struct Reader {
  std::string_view bytes;

  void operator()(auto&... parts) { (read(parts), ...); }

  void need(std::size_t size) const {
    if (size > bytes.size()) throw Error("a launch plan ends early");
  }

  template <typename T>
  void read(T& part) {
    if constexpr (std::is_scalar_v<T>) {
      need(sizeof part);
      std::memcpy(&part, bytes.data(), sizeof part);
      bytes.remove_prefix(sizeof part);
    } else if constexpr (requires { part.size(); }) {
      std::size_t size = 0;
      read(size);
      need(size);
      part.resize(size);
      for (auto& item : part) read(item);
    } else {
      fields(*this, part);
    }
  }
};

}  // namespace

std::string serialize(const Plan& plan) {
  Writer writer;
  writer(plan);
  return std::move(writer.bytes);
}

Plan deserialize(std::string_view bytes) {
  Plan plan;
  Reader{bytes}(plan);
  return plan;
}

}  // namespace kiln::codegen
