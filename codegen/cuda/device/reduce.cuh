// Reductions in the order of ir/reduction.hpp. Every combiner commutes, so a butterfly joins the
// same pairs as the tree, and leaves the result everywhere.
template <class T, class Combine>
INLINE T join_across_warp(T x, int width, Combine combine) {
  UNROLL for (int span = 1; span < width; span *= 2) {
    x = combine(x, T(__shfl_xor_sync(~0u, +x, span)));
  }
  return x;
}

// Joins each run of `size` adjacent lanes of the block. Every thread must call it.
template <int size, class T, int count, class Combine>
INLINE void join_in_pairs(T (&x)[count], Combine combine) {
  UNROLL for (int span = 1; span < size && span < count; span *= 2) {
    UNROLL for (int lane = 0; lane < count; ++lane) {
      if ((lane & span) == 0) x[lane] = x[lane + span] = combine(x[lane], x[lane + span]);
    }
  }
  if constexpr (size > count) {
    constexpr int threads = size / count;
    constexpr int warps = threads / 32;
    T total = join_across_warp(x[0], threads < 32 ? threads : 32, combine);
    if constexpr (warps > 1) {
      __shared__ T of_warp[32];
      const int warp = threadIdx.x / 32;
      __syncthreads();
      if (threadIdx.x % 32 == 0) of_warp[warp] = total;
      __syncthreads();
      total = join_across_warp(of_warp[warp / warps * warps + threadIdx.x % warps], warps, combine);
    }
    UNROLL for (int lane = 0; lane < count; ++lane) x[lane] = total;
  }
}

// The total of what `chunks` chunks left, `stride` words apart. A thread's accumulators lie a block
// apart, so that a warp reads neighbours. The tree then crosses the threads first.
template <int width, int threads, class T, class Combine>
INLINE T join_chunks(const char* words, i64 chunks, int stride, T identity, Combine combine) {
  constexpr int count = width / threads;
  T totals[count];
  UNROLL for (int lane = 0; lane < count; ++lane) totals[lane] = identity;
  _Pragma("unroll 8") for (i64 first = threadIdx.x; first < chunks; first += width) {
    UNROLL for (int lane = 0; lane < count; ++lane) {
      const i64 chunk = first + lane * threads;
      const T result = read<T>(words + 8 * stride * chunk, 0, chunk < chunks);
      if (chunk < chunks) totals[lane] = combine(totals[lane], result);
    }
  }
  UNROLL for (int lane = 0; lane < count; ++lane) {
    T across[1] = {totals[lane]};
    join_in_pairs<threads>(across, combine);
    totals[lane] = across[0];
  }
  join_in_pairs<count>(totals, combine);
  return totals[0];
}
