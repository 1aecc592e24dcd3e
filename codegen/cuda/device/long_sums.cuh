// Accumulators that are set aside: see split_long_sums in schedule/passes.hpp.

// A 0 that ptxas can neither fold nor work out early. No launch has a second row of blocks.
INLINE u32 unknown_zero() {
  u32 zero;
  asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(zero));
  return zero;
}

// The earlier part of a sum, and then a factor for each of its rows. It has no contents until the
// sum has taken more than `period` steps. An unknown index keeps it out of registers. Each word
// moves alone and the sum changes in place, or ptxas would copy the sum in every iteration.
template <int size, int rows, int period>
struct SumAside {
  f32 words[size + rows];

  __device__ void add_to(f32 (&sum)[size]) {
    volatile f32* own = words + unknown_zero();
    UNROLL for (int r = 0; r < rows; ++r) {
      // Without a branch between the rows, ptxas loads all of a large sum first, and spills.
      if (size > 64 && r > 0 && unknown_zero() != 0) break;
      const f32 factor = own[size + r];
      UNROLL for (int i = r * (size / rows); i < (r + 1) * (size / rows); ++i) {
        asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum[i]) : "f"(own[i]), "f"(factor));
      }
    }
  }
  __device__ void begin_lap(f32 (&sum)[size], int& steps, int more) {
    if ((steps + more - 1) / period != (steps - 1) / period) {
      if (steps > period) add_to(sum);
      const u32 zero = unknown_zero();
      volatile f32* own = words + zero;
      UNROLL for (int i = 0; i < size; ++i) {
        own[i] = sum[i];
        asm volatile("and.b32 %0, %0, %1;" : "+f"(sum[i]) : "r"(zero) : "memory");
      }
      UNROLL for (int r = 0; r < rows; ++r) own[size + r] = 1;
    }
    steps += more;
  }
  __device__ void scale(const f32 (&factors)[rows], int steps) {
    if (steps <= period) return;
    volatile f32* own = words + unknown_zero();
    UNROLL for (int r = 0; r < rows; ++r) own[size + r] = own[size + r] * factors[r];
  }
  __device__ void finish(f32 (&sum)[size], int& steps) {
    if (steps > period) add_to(sum);
    steps = 0;
  }
};
