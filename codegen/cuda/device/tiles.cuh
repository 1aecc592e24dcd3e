// Tiles in registers and in shared memory.
extern __shared__ __align__(1024) char shared[];

INLINE u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }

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

// Which places of a tile a thread holds: see tiles/layout.hpp.
template <int threads, int lanes, int run, bool is_accumulator>
struct Layout {
  int thread;

  __device__ int row(int slot) const {
    if (!is_accumulator) return slot * (threads / lanes) + thread / lanes;
    return slot / 2 * (threads / 2) + slot % 2 * 8 + (thread / 32 * 16 + thread % 32 / 4);
  }
  __device__ int past_first(int slot) const { return slot / run * (lanes * run) + slot % run; }
  __device__ int column(int slot) const { return past_first(slot) + thread % lanes * run; }
};

// Bit c says whether start + column < limit, or <= limit, in an accumulator's column slot c.
template <bool or_equal>
INLINE u32 columns_below(i32 start, i32 limit, int thread) {
  const int count = limit < start ? 0 : minimum(u32(limit) - u32(start), 128u) + or_equal;
  const int own = maximum(count - thread % 4 * 2, 0);
  u32 bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"((own >> 3) * 2 + minimum(own & 7, 2)));
  return bits;
}

// NVRTC would otherwise take the word apart, and test each part's bit.
INLINE bool has_bit(u32 bits, int bit) {
  asm("" : "+r"(bits));
  return bits & 1u << bit;
}

// A tile in shared memory is panels of 128-byte rows, whose 16-byte pieces are swizzled so that
// neither a row nor a column of them meets a bank twice.
template <class T, int rows>
INLINE int swizzled(int row, int column) {
  const u32 byte = column * sizeof(T);
  return byte / 128 * (rows * 128) + row * 128 + (byte % 128 ^ u32(row) % 8 * 16);
}

template <class T, int rows>
INLINE T& shared_at(int tile, int row, int column) {
  return *reinterpret_cast<T*>(shared + tile + swizzled<T, rows>(row, column));
}

template <int count, class T>
INLINE void read_run(T* to, const char* base, i64 offset, bool mask) {
  Packet<T, count> packet = {};
  if (mask) packet = *reinterpret_cast<const Packet<T, count>*>(base + offset * sizeof(T));
  UNROLL for (int i = 0; i < count; ++i) to[i] = packet.lane[i];
}

template <int count, class T>
INLINE void write_run(char* base, i64 offset, bool mask, const T (&from)[count]) {
  Packet<T, count> packet;
  UNROLL for (int i = 0; i < count; ++i) packet.lane[i] = from[i];
  if (mask) *reinterpret_cast<Packet<T, count>*>(base + offset * sizeof(T)) = packet;
}

// The same, to global memory. NVRTC 13.0 stores a packet lane by lane after some arithmetic on its
// address, such as a signed division's, so this names the instruction.
template <int count, class T>
INLINE void store_run(char* base, i64 offset, bool mask, const T (&from)[count]) {
  constexpr int words = sizeof(from) / 4;
  if constexpr (words != 1 && words != 2 && words != 4) {
    write_run(base, offset, mask, from);
  } else if (mask) {
    Packet<T, count> packet;
    UNROLL for (int i = 0; i < count; ++i) packet.lane[i] = from[i];
    const auto x = bitcast<Packet<u32, words>>(packet);
    const u64 to = __cvta_generic_to_global(base + offset * sizeof(T));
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

template <class T>
INLINE void add_atomically(char* base, i64 offset, bool mask, T value) {
  if (mask) atomicAdd(reinterpret_cast<T*>(base) + offset, value);
}
INLINE void add_atomically(char* base, i64 offset, bool mask, i64 value) {
  add_atomically(base, offset, mask, u64(value));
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
INLINE void join_chains(T (&totals)[count], T (&parts)[count][chains], Combine combine) {
  UNROLL for (int i = 0; i < count; ++i) {
    totals[i] = parts[i][0];
    UNROLL for (int k = 1; k < chains; ++k) totals[i] = combine(totals[i], parts[i][k]);
  }
}

// Joins what each run of `high` threads holds, keeping apart those that differ modulo `low`.
template <int low, int high, int threads, class T, int count, class Combine>
INLINE void join_threads(T (&x)[count], int thread, int buffer, Combine combine) {
  UNROLL for (int span = low; span < high && span < 32; span *= 2) {
    UNROLL for (int i = 0; i < count; ++i) x[i] =
        combine(x[i], T(__shfl_xor_sync(~0u, +x[i], span)));
  }
  if constexpr (high > 32 && high > low) {
    constexpr int kept = low < 32 ? low : 32, step = low / kept, group = high / 32;
    T(*of_warp)[threads / 32][kept] = reinterpret_cast<T(*)[threads / 32][kept]>(shared + buffer);
    const int warp = thread / 32, lane = thread % 32;
    sync_threads<threads>();
    UNROLL for (int i = 0; i < count; ++i) {
      if (lane < kept) of_warp[i][warp][lane] = x[i];
    }
    sync_threads<threads>();
    const int first = warp / group * group + warp % step;
    UNROLL for (int i = 0; i < count; ++i) {
      x[i] = of_warp[i][first][lane % kept];
      UNROLL for (int w = step; w < group; w += step) x[i] =
          combine(x[i], of_warp[i][first + w][lane % kept]);
    }
  }
}

template <int size>
INLINE bool warp_has_only(const f32 (&x)[size], f32 value) {
  bool holds = true;
  UNROLL for (int i = 0; i < size; ++i) holds &= x[i] == value;
  return __all_sync(~0u, holds);
}

INLINE u32 pair(u16 low, u16 high) { return low | u32(high) << 16; }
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

// Puts a 16-bit tile that is held two columns to a register into shared memory.
template <bool has_stmatrix, int rows, int columns, int threads, int size>
INLINE void store_pairs(int tile, const u32 (&pairs)[size], int thread) {
  constexpr int across = columns / 8;
  const int own = has_stmatrix
                      ? swizzled<u16, rows>(thread / 32 * 16 + thread % 16, thread % 32 / 16 * 8)
                      : swizzled<u16, rows>(thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2);
  UNROLL for (int band = 0; band < size / across / 2; ++band) {
    UNROLL for (int c = 0; c < across; c += has_stmatrix ? 2 : 1) {
      const u32* from = pairs + 2 * band * across + c;
      const int to = tile + (c / 8 * rows + band * (threads / 2)) * 128 + (own ^ c % 8 * 16);
      if constexpr (has_stmatrix) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                         shared_address(to)),
                     "r"(from[0]), "r"(from[across]), "r"(from[1]), "r"(from[across + 1])
                     : "memory");
      } else {
        *reinterpret_cast<u32*>(shared + to) = from[0];
        *reinterpret_cast<u32*>(shared + to + 8 * 128) = from[across];
      }
    }
  }
}

// An operand of `dot` in shared memory: a tile of `rows` rows at `offset`, or its transpose.
template <int stored_rows, bool is_transposed>
struct InShared {
  static constexpr int rows = stored_rows;
  static constexpr bool transposed = is_transposed;
  int offset;
};

#define FOR_PLACES(row_slots, column_slots, run) \
  UNROLL for (int r = 0; r < row_slots; ++r) UNROLL for (int c = 0; c < column_slots; c += run)
