// Rows that start anywhere, in accesses of 16 bytes. A warp holds one run of a row's columns, and
// moves the aligned chunks that cover it. Each lane's part is then a funnel shift of its own chunk
// and the next lane's.
//
// `is_inside(column)` must hold for one range of columns. If that has the run's first, it need only
// be asked at the ends of each chunk. If it has the row's first instead, it ends before the run.
// Any other run goes an element at a time.

// A blocked layout with a `run`: see schedule/layout.hpp.
template <int threads, int across, int vector, int run>
struct RunLayout {
  int thread;

  __device__ int row(int slot) const { return slot * (threads / across) + thread / across; }
  __device__ int first_of_run() const { return thread % across / 32 * (32 * run * vector); }
  __device__ int past_first(int slot) const {
    return (slot / vector / run * across * run + slot / vector % run * 32) * vector + slot % vector;
  }
  __device__ int column(int slot) const {
    return past_first(slot) + (first_of_run() + thread % 32 * vector);
  }
};

// `Bits` is the unsigned type of an element's size.
template <class Bits, int vector, int run>
struct Run {
  static constexpr int size = sizeof(Bits), in_word = 4 / size, in_chunk = 16 / size;
  static constexpr int in_vector = vector / in_chunk, chunks = run * in_vector;
  // One more chunk follows the run's last. Only the first lane's counts.
  u32 words[chunks + 1][4] = {};
  const int lane = threadIdx.x % 32;

  // From the start of the run.
  __device__ int column(int chunk) const {
    return lane * vector + (chunk / in_vector * 32 * vector + chunk % in_vector * in_chunk);
  }
  __device__ Bits get(int chunk, int i) const {
    return words[chunk][i / in_word] >> i % in_word * 8 * size;
  }
  // The element must be 0.
  __device__ void set(int chunk, int i, Bits value) {
    words[chunk][i / in_word] |= u32(value) << i % in_word * 8 * size;
  }

  template <int whole_words>
  __device__ void shift_by(int bits) {
    UNROLL for (int first = 0; first < chunks; first += in_vector) {
      u32 line[4 * in_vector + 4];
      UNROLL for (int w = 0; w < 4 * in_vector; ++w) line[w] = words[first + w / 4][w % 4];
      // The last lane's neighbour is the first, a vector later.
      UNROLL for (int w = 0; w <= whole_words; ++w) {
        const u32 own = line[w], later = words[first + in_vector][w];
        line[4 * in_vector + w] = __shfl_sync(~0u, lane == 0 ? later : own, lane + 1);
      }
      UNROLL for (int w = 0; w < 4 * in_vector; ++w) {
        words[first + w / 4][w % 4] =
            __funnelshift_r(line[whole_words + w], line[whole_words + w + 1], bits);
      }
    }
  }

  // Drops the run's first `bytes`, which are fewer than 16. A register cannot be chosen by a
  // variable, so each count of words has its own code.
  __device__ void shift(int bytes) {
    const int whole_words = agreed(bytes / 4), bits = bytes % 4 * 8;
    if (whole_words == 0) return shift_by<0>(bits);
    if (whole_words == 1) return shift_by<1>(bits);
    if (whole_words == 2) return shift_by<2>(bits);
    shift_by<3>(bits);
  }
};

// `offset` is that of the run's `first` column. No chunk is read that has no element inside.
template <class Bits, int vector, int run, class T, class Mask>
INLINE void read_run(T* to, const char* base, i64 offset, int first, Mask is_inside) {
  using Own = Run<Bits, vector, run>;
  constexpr int size = Own::size, in_chunk = Own::in_chunk, chunks = Own::chunks;
  Own own;
  const char* from = base + offset * size;
  if (agreed(is_inside(first))) {
    const int before = u32(u64(from)) % 16 / size;
    bool is_read[chunks + 1];
    UNROLL for (int chunk = 0; chunk <= chunks; ++chunk) {
      const int column = own.column(chunk) - before;
      is_read[chunk] = is_inside(first + (chunk == 0 ? maximum(column, 0) : column));
      if (chunk == chunks) is_read[chunk] &= own.lane == 0 && before != 0;
      read_vector<4>(own.words[chunk], from + i64(own.column(0) - before) * size,
                     (own.column(chunk) - own.column(0)) / Own::in_word, is_read[chunk]);
    }
    own.shift(before * size);
    UNROLL for (int chunk = 0; chunk < chunks; ++chunk) {
      const int column = first + own.column(chunk);
      if (!is_read[chunk] || is_inside(column + in_chunk - 1)) continue;
      int bits = 0;
      _Pragma("unroll 1") while (is_inside(column + bits / (8 * size))) bits += 8 * size;
      UNROLL for (int w = 0; w < 4; ++w) own.words[chunk][w] &=
          __funnelshift_lc(~0u, 0, maximum(bits - 32 * w, 0));
    }
  } else if (!is_inside(0)) {
    UNROLL for (int chunk = 0; chunk < chunks; ++chunk) {
      UNROLL for (int i = 0; i < in_chunk; ++i) {
        const int column = own.column(chunk) + i;
        own.set(chunk, i, read<Bits>(from, column, is_inside(first + column)));
      }
    }
  }
  UNROLL for (int i = 0; i < vector * run; ++i) to[i] =
      bitcast<T>(own.get(i / in_chunk, i % in_chunk));
}

// `values` has this thread's elements, singly or as words. No byte is written but theirs.
template <class Bits, int vector, int run, class V, int count, class Mask>
INLINE void write_run(const V (&values)[count], char* base, i64 offset, int first, Mask is_inside) {
  using Own = Run<Bits, vector, run>;
  constexpr int size = Own::size, in_chunk = Own::in_chunk, chunks = Own::chunks;
  Own own;
  UNROLL for (int i = 0; i < count; ++i) {
    if constexpr (sizeof(V) == 4) {
      own.words[i / 4][i % 4] = bitcast<u32>(values[i]);
    } else {
      own.set(i / in_chunk, i % in_chunk, bitcast<Bits>(values[i]));
    }
  }
  char* to = base + offset * size;
  const auto write_elements = [&](int chunk, int column, int end) {
    UNROLL for (int i = 0; i < in_chunk; ++i) write(
        to + i64(column) * size, i, i < end && is_inside(first + column + i), own.get(chunk, i));
  };
  // A lane stores part of its neighbour's columns, which that one may read before or after.
  __syncwarp();
  if (agreed(is_inside(first))) {
    const int head = (0 - u32(u64(to))) % 16 / size;
    if (own.lane == 0) write_elements(0, 0, head);
    own.shift(head * size);
    UNROLL for (int chunk = 0; chunk < chunks; ++chunk) {
      const int column = own.column(chunk) + head;
      const int end = chunk == chunks - 1 && own.lane == 31 ? in_chunk - head : in_chunk;
      const bool is_whole = end == in_chunk && is_inside(first + column + in_chunk - 1);
      store_vector<Bits>(to + i64(own.column(0) + head) * size, own.column(chunk) - own.column(0),
                         is_whole, own.words[chunk]);
      if (!is_whole && is_inside(first + column)) write_elements(chunk, column, end);
    }
  } else if (!is_inside(0)) {
    UNROLL for (int chunk = 0; chunk < chunks; ++chunk)
        write_elements(chunk, own.column(chunk), in_chunk);
  }
  __syncwarp();
}
