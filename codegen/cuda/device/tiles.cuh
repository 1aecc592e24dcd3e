// Tiles in registers.
extern __shared__ __align__(1024) char shared[];

// Until the stream's earlier kernel has ended, and its writes are visible. Needs sm_90.
INLINE void await_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The threads that hold tiles. A producer, if there is one, is not among them.
template <int threads>
INLINE void sync_threads() {
  asm volatile("bar.sync 0, %0;" ::"n"(threads) : "memory");
}

INLINE f32 fast_exp2f(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE f32 fast_log2f(f32 x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE f32 fast_tanhf(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE f32 fast_divide(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The first lane's value. It shows ptxas that a warp agrees.
template <class T>
INLINE T agreed(T x) {
  return T(__shfl_sync(~0u, +x, 0));
}

// Which elements of a tile a thread holds: see schedule/layout.hpp.
template <int threads, int across, int vector>
struct BlockedLayout {
  int thread;

  __device__ int row(int slot) const { return slot * (threads / across) + thread / across; }
  __device__ int past_first(int slot) const {
    return slot / vector * (across * vector) + slot % vector;
  }
  __device__ int column(int slot) const { return past_first(slot) + thread % across * vector; }
};

// `width` is the columns of each warp.
template <int threads, int across>
struct MmaLayout {
  static constexpr int warps_across = across, down = threads / 32 / across, period = 16 * down;
  int thread;

  __device__ int first_row() const { return (across == 1 ? thread / 32 : thread / 32 % down) * 16; }
  __device__ int first_column(int width) const {
    return across == 1 ? 0 : thread / 32 / down * width;
  }
  __device__ int row(int slot) const {
    return slot / 2 * period + slot % 2 * 8 + (first_row() + thread % 32 / 4);
  }
  __device__ int past_first(int slot) const { return slot / 2 * 8 + slot % 2; }
  // With a sum in place of the `|`, NVRTC does not see which columns agree once bits are masked
  // off.
  __device__ int column(int slot, int width = 0) const {
    return first_column(width) + (past_first(slot) | thread % 4 * 2);
  }
  // Bit c says whether column slot c is among a tile's first `count` columns.
  __device__ u32 slots_below(int count, int width) const {
    const int own = maximum(count - column(0, width), 0);
    u32 bits;
    asm("bmsk.clamp.b32 %0, 0, %1;"
        : "=r"(bits)
        : "r"(minimum((own >> 3) * 2 + minimum(own & 7, 2), 32)));
    return bits;
  }
};

#define FOR_SLOTS(row_slots, column_slots, step) \
  UNROLL for (int r = 0; r < row_slots; ++r) UNROLL for (int c = 0; c < column_slots; c += step)

#define FOR_PART(row_slots, column_slots, step) \
  UNROLL for (int r = 0; r < row_slots; ++r)    \
      UNROLL for (int c = part; c < part + column_slots; c += step)

template <class T, int size>
INLINE void copy_registers(T (&to)[size], const T (&from)[size]) {
  UNROLL for (int i = 0; i < size; ++i) to[i] = from[i];
}

// How many of a tile's columns have start + column < limit, or <= limit.
template <bool or_equal>
INLINE int columns_before(i32 start, i32 limit) {
  return limit < start ? 0 : minimum(u32(limit) - u32(start), 65536u) + or_equal;
}

// NVRTC would otherwise take the word apart, and test each part's bit.
INLINE bool has_bit(u32 bits, int bit) {
  asm("" : "+r"(bits));
  return bits & 1u << bit;
}

template <int count, class T>
INLINE void read_vector(T* to, const char* base, i64 offset, bool mask) {
  using Memory = Packet<typename Stored<T>::type, count>;
  if constexpr (sizeof(T) == 1 && count == 2) {
    // NVRTC would load two bytes into two registers, even for what needs them in one.
    u16 word = mask ? *reinterpret_cast<const u16*>(base + offset) : 0;
    asm("" : "+h"(word));
    to[0] = T(u8(word)), to[1] = T(word >> 8);
    return;
  }
  Memory packet = {};
  if (mask) packet = *reinterpret_cast<const Memory*>(base + offset * sizeof(T));
  UNROLL for (int i = 0; i < count; ++i) to[i] = packet.lane[i];
}

// Where paths meet, NVRTC keeps each 16-bit element in a register of its own, unless they are
// words.
template <int count>
INLINE void read_pairs(u32* to, const char* base, i64 offset, bool mask) {
  read_vector<count / 2>(to, base + offset * 2, 0, mask);
}
template <class T, int size>
INLINE void split_pairs(T (&to)[2 * size], const u32 (&pairs)[size]) {
  UNROLL for (int i = 0; i < 2 * size; ++i) to[i] = T(pairs[i / 2] >> i % 2 * 16);
}

template <int count, class T>
INLINE void write_vector(char* to, bool mask, const T (&from)[count]) {
  Packet<T, count> packet;
  UNROLL for (int i = 0; i < count; ++i) packet.lane[i] = from[i];
  if (mask) *reinterpret_cast<Packet<T, count>*>(to) = packet;
}

// The same, to a tensor of `Element`s. NVRTC 13.0 stores a packet lane by lane after some
// arithmetic on its address, such as a signed division's, so this names the instruction.
template <class Element, int count, class T>
INLINE void store_vector(char* base, i64 offset, bool mask, const T (&from)[count]) {
  constexpr int words = sizeof(from) / 4;
  if constexpr (words != 1 && words != 2 && words != 4) {
    write_vector(base + offset * sizeof(Element), mask, from);
  } else if (mask) {
    Packet<T, count> packet;
    UNROLL for (int i = 0; i < count; ++i) packet.lane[i] = from[i];
    const auto x = bitcast<Packet<u32, words>>(packet);
    const u64 to = __cvta_generic_to_global(base + offset * sizeof(Element));
    if constexpr (words == 1) {
      asm volatile("st.global.u32 [%0], %1;" ::"l"(to), "r"(x.lane[0]) : "memory");
    } else if constexpr (words == 2) {
      asm volatile("st.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(x.lane[0]), "r"(x.lane[1])
                   : "memory");
    } else {
      asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x.lane[0]),
                   "r"(x.lane[1]), "r"(x.lane[2]), "r"(x.lane[3])
                   : "memory");
    }
  }
}

// Needs sm_90.
template <class Element, int count>
INLINE void add_vector(char* base, i64 offset, bool mask, const f32 (&x)[count]) {
  if (!mask) return;
  const u64 to = __cvta_generic_to_global(base + offset * 4);
  if constexpr (count == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(to), "f"(x[0]), "f"(x[1]) : "memory");
  } else {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x[0]), "f"(x[1]),
                 "f"(x[2]), "f"(x[3])
                 : "memory");
  }
}

// Element k of lane q of four changes places with element q of lane k.
INLINE void transpose_across_lanes(u32 (&x)[4], int thread) {
  UNROLL for (int span = 1; span < 4; span *= 2) {
    const bool is_upper = thread & span;
    UNROLL for (int k = 0; k < 4; ++k) {
      if (k & span) continue;
      const u32 received = __shfl_xor_sync(~0u, is_upper ? x[k] : x[k + span], span);
      x[k] = is_upper ? received : x[k];
      x[k + span] = is_upper ? x[k + span] : received;
    }
  }
}

template <class T, int count, int chains, class Combine>
INLINE void combine_chains(T (&totals)[count], T (&parts)[count][chains], Combine combine) {
  UNROLL for (int i = 0; i < count; ++i) {
    totals[i] = parts[i][0];
    UNROLL for (int k = 1; k < chains; ++k) totals[i] = combine(totals[i], parts[i][k]);
  }
}

// Combines what the lanes hold whose numbers differ only in the bits from `low` up to `high`.
template <int low, int high, class T, int count, class Combine>
INLINE void combine_lanes(T (&x)[count], Combine combine) {
  UNROLL for (int span = low; span < high; span *= 2) {
    UNROLL for (int i = 0; i < count; ++i) x[i] =
        combine(x[i], T(__shfl_xor_sync(~0u, +x[i], span)));
  }
}

// After that, combines what `warps` warps hold that lie `stride` apart.
template <int low, int high, int stride, int warps, int threads, class T, int count, class Combine>
INLINE void combine_warps(T (&x)[count], int thread, int buffer, Combine combine) {
  constexpr int kinds = 32 / (high / low);
  T(*of_warp)[threads / 32][kinds] = reinterpret_cast<T(*)[threads / 32][kinds]>(shared + buffer);
  const int warp = thread / 32, lane = thread % 32, kind = lane % low + lane / high * low;
  sync_threads<threads>();
  UNROLL for (int i = 0; i < count; ++i) {
    if (lane % high < low) of_warp[i][warp][kind] = x[i];
  }
  sync_threads<threads>();
  const int first = warp - warp / stride % warps * stride;
  UNROLL for (int i = 0; i < count; ++i) {
    x[i] = of_warp[i][first][kind];
    UNROLL for (int w = 1; w < warps; ++w) x[i] =
        combine(x[i], of_warp[i][first + w * stride][kind]);
  }
}

INLINE u32 pair(u16 low, u16 high) { return low | u32(high) << 16; }
INLINE u32 pair_of_bytes(u8 low, u8 high) { return __byte_perm(low | high << 8, 0, 0x4140); }
// One instruction can mask and set bits, but only one of its constants can be written into it. No
// launch has a second row of blocks.
INLINE u32 in_register(u32 constant) { return constant + blockIdx.y; }
INLINE u32 nearest_pair_f16(f32 low, f32 high) {
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
INLINE u32 nearest_pair_bf16(f32 low, f32 high) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
INLINE u32 subtract_pair_f16(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 subtract_pair_bf16(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));
  return a;
}
