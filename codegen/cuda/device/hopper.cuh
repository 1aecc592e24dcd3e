// What sm_90a adds: rings that producer warps fill, TMA, and wgmma.
struct __align__(64) TensorMap {
  char bytes[128];
};

INLINE void wait_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
      "again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Orders ordinary reads and writes of shared memory before those of TMA and wgmma.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Holds for one lane of a warp whose lanes are all here.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE Slot agreed_slot(Slot slot) { return {slot.stage, agreed(slot.offset)}; }

template <int start, int bytes, int depth, int barriers>
struct Ring : Buffer<start, bytes, depth> {
  __device__ u32 full(Slot slot) const {
    return shared_address(barriers + slot.stage % depth * 16);
  }
  __device__ u32 empty(Slot slot) const { return full(slot) + 8; }

  __device__ void initialize(int writers, int readers) const {
    _Pragma("unroll 4") for (int stage = 0; stage < depth; ++stage) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full(this->at(stage))),
                   "r"(writers));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty(this->at(stage))),
                   "r"(readers));
    }
  }

  __device__ void acquire(Slot slot) const {
    wait_phase(empty(slot), (slot.stage / depth & 1) ^ 1);
  }
  __device__ void wait(Slot slot) const { wait_phase(full(slot), slot.stage / depth & 1); }
  // Every warp answers, so that none can fall a whole phase behind.
  __device__ void release(Slot slot) const {
    if (threadIdx.x % 32 == 0) arrive(empty(slot));
  }
  __device__ void release_by_threads(Slot slot) const { arrive(empty(slot)); }

  __device__ void release_in_cluster(Slot slot) const {
    asm volatile(
        "{.reg .pred p; .reg .b32 remote; setp.lt.u32 p, %1, 2;"
        "mapa.shared::cluster.u32 remote, %0, %2; @p mbarrier.arrive.shared::cluster.b64 _, "
        "[remote];}" ::"r"(empty(slot)),
        "r"(threadIdx.x % 32), "r"(threadIdx.x % 2)
        : "memory");
  }

  // For one whole warp.
  template <class T>
  __device__ void send(T word) {
    const Slot slot = this->next();
    acquire(slot);
    __syncwarp();
    if (is_elected()) {
      *reinterpret_cast<T*>(shared + slot.offset) = word;
      arrive(full(slot));
    }
  }
  // Passes on the counter's next number, from `first` up.
  __device__ u32 send_next(u32* counter, u32 first) {
    const Slot slot = this->next();
    acquire(slot);
    u32 word = 0;
    if (threadIdx.x == 0) {
      word = first + atomicAdd(counter, 1);
      *reinterpret_cast<u32*>(shared + slot.offset) = word;
      arrive(full(slot));
    }
    return agreed(word);
  }
  template <class T>
  __device__ T receive() {
    const Slot slot = this->next();
    wait(slot);
    const T word = agreed<T>(*reinterpret_cast<volatile T*>(shared + slot.offset));
    release_by_threads(slot);
    return word;
  }
};

INLINE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.aligned;"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

#define COPY_BOX_AS(rank, corner, mode, mask, ...)                                                \
  asm volatile("cp.async.bulk.tensor." rank                                                       \
               ".shared::cluster.global.mbarrier::complete_tx::bytes" mode " [%0], [%1, {" corner \
               "}], [%2]" mask ";"                                                                \
               :                                                                                  \
               : "r"(shared_address(to)), "l"(&map), "r"(barrier), __VA_ARGS__                    \
               : "memory")
#define COPY_BOX(rank, corner, ...)                                       \
  if constexpr (is_for_both) {                                            \
    COPY_BOX_AS(rank, corner, ".multicast::cluster", ", 3", __VA_ARGS__); \
  } else {                                                                \
    COPY_BOX_AS(rank, corner, "", "", __VA_ARGS__);                       \
  }

// The corner's innermost index comes first.
template <int rank, bool is_for_both>
INLINE void copy_box(int to, const TensorMap& map, u32 barrier, int a, int b, int c = 0, int d = 0,
                     int e = 0) {
  if (rank == 2) {
    COPY_BOX("2d", "%3,%4", "r"(a), "r"(b))
  }
  if (rank == 3) {
    COPY_BOX("3d", "%3,%4,%5", "r"(a), "r"(b), "r"(c))
  }
  if (rank == 4) {
    COPY_BOX("4d", "%3,%4,%5,%6", "r"(a), "r"(b), "r"(c), "r"(d))
  }
  if (rank == 5) {
    COPY_BOX("5d", "%3,%4,%5,%6,%7", "r"(a), "r"(b), "r"(c), "r"(d), "r"(e))
  }
}

#define STORE_BOX(rank, corner, ...)                                                              \
  if constexpr (adds) {                                                                           \
    asm volatile("cp.reduce.async.bulk.tensor." rank                                              \
                 ".global.shared::cta.add.tile.bulk_group [%1, {" corner "}], [%0];"              \
                 :                                                                                \
                 : "r"(shared_address(from)), "l"(&map), __VA_ARGS__                              \
                 : "memory");                                                                     \
  } else {                                                                                        \
    asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.tile.bulk_group [%1, {" corner \
                 "}], [%0];"                                                                      \
                 :                                                                                \
                 : "r"(shared_address(from)), "l"(&map), __VA_ARGS__                              \
                 : "memory");                                                                     \
  }

template <bool adds, int rank>
INLINE void store_box(int from, const TensorMap& map, int a, int b, int c = 0, int d = 0,
                      int e = 0) {
  if (rank == 2) {
    STORE_BOX("2d", "%2,%3", "r"(a), "r"(b))
  }
  if (rank == 3) {
    STORE_BOX("3d", "%2,%3,%4", "r"(a), "r"(b), "r"(c))
  }
  if (rank == 4) {
    STORE_BOX("4d", "%2,%3,%4,%5", "r"(a), "r"(b), "r"(c), "r"(d))
  }
  if (rank == 5) {
    STORE_BOX("5d", "%2,%3,%4,%5,%6", "r"(a), "r"(b), "r"(c), "r"(d), "r"(e))
  }
}
INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until TMA has read all that this warp gave it, or even written it.
template <bool until_written>
INLINE void wait_stores() {
  if constexpr (until_written) {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  } else {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
  __syncwarp();
}

// Puts an f32 accumulator into shared memory. The swizzle puts the same columns of two adjacent
// rows in the same banks, so odd rows take the halves of each panel in the other order.
template <int rows, int width, int size, class Layout>
INLINE void store_words(int tile, const f32 (&from)[size], Layout layout) {
  constexpr int slots = width / 4;
  const bool is_odd = layout.row(0) % 2;
  const int own = swizzled<f32, rows>(layout.row(0), layout.column(0, width) + is_odd * 16);
  FOR_SLOTS(size / slots, slots, 2) {
    const f32 *even = from + r * slots + c, *odd = from + r * slots + (c ^ 4);
    const f32 vector[2] = {is_odd ? odd[0] : even[0], is_odd ? odd[1] : even[1]};
    const int row = Layout{0}.row(r);
    write_vector(shared + tile + (c / 8 * rows + row) * 128 + (own ^ c % 8 * 16), true, vector);
  }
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
INLINE void wait_dots() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// The descriptor of the operand's rows or columns from `first` on, at depth `k`.
template <bool depth_runs_down, int rows>
INLINE u64 descriptor(int tile, u32 first, int k) {
  const u32 leading = depth_runs_down ? rows * 128 / 16 : 1;
  const u32 within = depth_runs_down ? first / 64 * (rows * 128) + first % 64 * 2 + k * 128
                                     : first * 128 + k / 64 * (rows * 128) + k % 64 * 2;
  // In a cluster, an address has its block's number above these bits.
  const u32 base = shared_address(0) & 0xffffff;
  // The high word has the swizzle and the stride. NVRTC would hoist plain arithmetic out of the
  // loops, and keep so many descriptors that they leave the uniform registers, and spill.
  u64 words;
  asm volatile("{.reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, 0x40000040};}"
               : "=l"(words)
               : "r"((base + tile) >> 4), "r"((within >> 4) + (leading << 16)));
  return words;
}

template <int depth, int rows, bool transposed>
INLINE u64 left_operand(InShared<rows, transposed> a, int /*band*/, int row, int k) {
  return descriptor<transposed, rows>(a.offset, row, k);
}
template <int depth, int size>
INLINE const u32* left_operand(const u32 (&pairs)[size], int band, int /*row*/, int k) {
  return pairs + band * (depth / 4) + k / 8;
}

// `Step::issue` is one wgmma. A group takes `width` columns, and bands of rows that lie `period`
// apart.
template <class Step, int width, int depth, int period, int size, class Left, class Right>
INLINE void start_dot(f32 (&sum)[size], Left&& a, Right b, int row, int column, bool accumulates) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < depth; k += 16) {
    UNROLL for (int band = 0; band < 2 * size / width; ++band) {
      Step::issue(sum + band * (width / 2), left_operand<depth>(a, band, band * period + row, k),
                  descriptor<!Right::transposed, Right::rows>(b.offset, column, k),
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

template <int count>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}
