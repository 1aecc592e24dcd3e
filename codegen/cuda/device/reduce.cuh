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

template <int threads, class T, class Combine>
INLINE T join_across_block(T x, Combine combine) {
  T lanes[1] = {x};
  join_in_pairs<threads>(lanes, combine);
  return lanes[0];
}

// Joins each of a block's chunks from its warps' parts, and writes the totals `stride` bytes apart.
template <int warps, class T, int count, class Combine>
INLINE void write_totals(char* to, int stride, int chunks, const T (&parts)[count],
                         Combine combine) {
  static_assert(count <= 32);
  if (threadIdx.x >= 32) return;
  const int chunk = threadIdx.x / warps;
  const T total = join_across_warp(chunk < chunks ? parts[threadIdx.x] : T(0), warps, combine);
  write(to + chunk * stride, 0, chunk < chunks && threadIdx.x % warps == 0, total);
}
