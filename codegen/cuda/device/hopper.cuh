// Loads and dots for sm_90a: a producer warp feeds rings by TMA, and warp groups issue wgmma.
struct __align__(64) TensorMap {
  char bytes[128];
};

INLINE void await_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
      "again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Makes ordinary writes to shared memory visible to TMA and wgmma.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Holds for one lane of a warp whose lanes are all here.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Both sides count the tiles that pass through, and that count is a tile's ticket.
template <int start, int bytes, int depth, int barriers, int writers = 1>
struct Ring {
  u32 next = 0;

  __device__ int offset(u32 ticket) const { return start + ticket % depth * bytes; }
  __device__ u32 full(u32 ticket) const { return shared_address(barriers + ticket % depth * 16); }
  __device__ u32 empty(u32 ticket) const { return full(ticket) + 8; }

  __device__ void initialize(int warps) const {
    UNROLL for (int slot = 0; slot < depth; ++slot) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full(slot)), "n"(writers));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(slot)), "r"(warps));
    }
  }

  __device__ u32 claim() {
    await_phase(empty(next), (next / depth & 1) ^ 1);
    return next++;
  }
  __device__ void expect(u32 ticket) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full(ticket)),
                 "n"(bytes)
                 : "memory");
  }
  // Passes on the counter's next number, from `first` up.
  __device__ u32 send_next(u32* counter, u32 first) {
    const u32 ticket = claim();
    u32 word = 0;
    if (threadIdx.x == 0) {
      word = first + atomicAdd(counter, 1);
      *reinterpret_cast<u32*>(shared + offset(ticket)) = word;
      arrive(full(ticket));
    }
    return __shfl_sync(~0u, word, 0);
  }

  __device__ void await(u32 ticket) const { await_phase(full(ticket), ticket / depth & 1); }
  // Every warp answers, so that none can fall a whole phase behind.
  __device__ void release(u32 ticket) const {
    if (threadIdx.x % 32 == 0) arrive(empty(ticket));
  }
  __device__ u32 receive() {
    await(next);
    const u32 word = __shfl_sync(~0u, *reinterpret_cast<volatile u32*>(shared + offset(next)), 0);
    release(next++);
    return word;
  }
};

#define COPY_BOX(rank, corner, ...)                                                       \
  asm volatile("cp.async.bulk.tensor." rank                                               \
               ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" corner \
               "}], [%2];"                                                                \
               :                                                                          \
               : "r"(shared_address(to)), "l"(&map), "r"(barrier), __VA_ARGS__            \
               : "memory")

// The corner's innermost index comes first.
template <int rank>
INLINE void copy_box(int to, const TensorMap& map, u32 barrier, int a, int b, int c = 0, int d = 0,
                     int e = 0) {
  if (rank == 2) COPY_BOX("2d", "%3,%4", "r"(a), "r"(b));
  if (rank == 3) COPY_BOX("3d", "%3,%4,%5", "r"(a), "r"(b), "r"(c));
  if (rank == 4) COPY_BOX("4d", "%3,%4,%5,%6", "r"(a), "r"(b), "r"(c), "r"(d));
  if (rank == 5) COPY_BOX("5d", "%3,%4,%5,%6,%7", "r"(a), "r"(b), "r"(c), "r"(d), "r"(e));
}

INLINE void copy_word(int to, const char* from, bool mask) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(mask ? 4 : 0)
               : "memory");
}
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
template <class T, int size, class Places>
INLINE void load_row(T (&to)[size], int row, Places places) {
  UNROLL for (int c = 0; c < size; c += 2)
      read_run<2>(to + c, shared + row, places.column(c), true);
}

#define ADD_BOX(rank, corner, ...)                                                 \
  asm volatile("cp.reduce.async.bulk.tensor." rank                                 \
               ".global.shared::cta.add.tile.bulk_group [%1, {" corner "}], [%0];" \
               :                                                                   \
               : "r"(shared_address(from)), "l"(&map), __VA_ARGS__                 \
               : "memory")

template <int rank>
INLINE void add_box(int from, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) {
  if (rank == 2) ADD_BOX("2d", "%2,%3", "r"(a), "r"(b));
  if (rank == 3) ADD_BOX("3d", "%2,%3,%4", "r"(a), "r"(b), "r"(c));
  if (rank == 4) ADD_BOX("4d", "%2,%3,%4,%5", "r"(a), "r"(b), "r"(c), "r"(d));
  if (rank == 5) ADD_BOX("5d", "%2,%3,%4,%5,%6", "r"(a), "r"(b), "r"(c), "r"(d), "r"(e));
}
INLINE void commit_bulk_adds() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until TMA has read all that this warp gave it.
INLINE void await_bulk_adds() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// The swizzle puts the same columns of two adjacent rows in the same banks, so odd rows take the
// halves of each panel in the other order.
template <int rows, int columns, int size, class Places>
INLINE void store_for_bulk_add(int tile, const f32 (&from)[size], Places places) {
  constexpr int slots = columns / 4;
  const bool is_odd = places.row(0) % 2;
  const int own = swizzled<f32, rows>(places.row(0), places.column(0) + is_odd * 16);
  FOR_PLACES(size / slots, slots, 2) {
    const f32 *even = from + r * slots + c, *odd = from + r * slots + (c ^ 4);
    const f32 run[2] = {is_odd ? odd[0] : even[0], is_odd ? odd[1] : even[1]};
    const int row = Places{0}.row(r);
    write_run(shared + tile + (c / 8 * rows + row) * 128 + (own ^ c % 8 * 16), 0, true, run);
  }
  fence_async();
  __syncwarp();
}

INLINE void add_pair(char* base, i64 offset, bool mask, const f32 (&pair)[2]) {
  if (!mask) return;
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(base + offset * 4), "f"(pair[0]),
               "f"(pair[1])
               : "memory");
}

INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The compiler cannot see that wgmma uses and defines registers after it has been issued.
template <int size>
INLINE void pin(f32 (&x)[size]) {
  UNROLL for (int i = 0; i < size; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int size>
INLINE void pin(u32 (&x)[size]) {
  UNROLL for (int i = 0; i < size; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Unlike `pin`, ptxas sees this too. No launch has a second row of blocks.
template <int size>
INLINE void seem_to_write(u32 (&x)[size]) {
  UNROLL for (int i = 0; i < size; ++i) {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 2; @p mov.b32 %0, 0;}"
                 : "+r"(x[i])
                 : "r"(gridDim.y));
  }
}

template <int pending>
INLINE void await_dots() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// The descriptor of the operand's rows or columns from `first` on, at depth `k`.
template <bool depth_runs_down, int rows>
INLINE u64 descriptor(int tile, int first, int k) {
  constexpr u64 swizzle_and_stride = 0x4000004000000000ull;
  const u32 leading = depth_runs_down ? rows * 128 / 16 : 1;
  const u32 within = depth_runs_down ? first / 64 * (rows * 128) + k * 128
                                     : first * 128 + k / 64 * (rows * 128) + k % 64 * 2;
  return swizzle_and_stride | ((shared_address(tile) >> 4) + (within >> 4) + (leading << 16));
}

template <int depth, int rows, bool transposed>
INLINE u64 left_operand(InShared<rows, transposed> a, int /*band*/, int row, int k) {
  return descriptor<transposed, rows>(a.offset, row, k);
}
template <int depth, int size>
INLINE const u32* left_operand(const u32 (&pairs)[size], int band, int /*row*/, int k) {
  return pairs + band * (depth / 4) + k / 8;
}

template <int rows, int depth, int threads, int size>
INLINE void load_pairs(u32 (&pairs)[size], int tile, int thread) {
  UNROLL for (int band = 0; band < size / (depth / 4); ++band) {
    UNROLL for (int k = 0; k < depth; k += 16) {
      u32* to = pairs + band * (depth / 4) + k / 8;
      const int row = band * (threads / 2) + thread / 32 * 16 + thread % 16;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to[0]), "=r"(to[depth / 8]), "=r"(to[1]), "=r"(to[depth / 8 + 1])
                   : "r"(shared_address(tile + swizzled<u16, rows>(row, k + thread % 32 / 16 * 8)))
                   : "memory");
    }
  }
}

// `Step::issue` is one wgmma, which the compiler writes for each shape since it names every
// register.
template <class Step, int columns, int depth, int threads, int size, class Left, class Right>
INLINE void issue_dot(f32 (&sum)[size], Left&& a, Right b, int group, bool accumulates) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < depth; k += 16) {
    UNROLL for (int band = 0; band < 2 * size / columns; ++band) {
      Step::issue(sum + band * (columns / 2),
                  left_operand<depth>(a, band, band * (threads / 2) + group * 64, k),
                  descriptor<!Right::transposed, Right::rows>(b.offset, 0, k),
                  accumulates || k > 0);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void take_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
template <int groups>
INLINE void pass_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(group == groups - 1 ? 1 : 2 + group) : "memory");
}
INLINE void sync_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(5 + group) : "memory"); }

template <int count>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}
