// Dots of 8-bit and 32-bit factors that a warp computes by itself. Fragments of any type lie in the
// same bytes, so the functions of mma_sync.cuh serve, with depths counted in pairs of bytes.

// An accumulator's thread has two of every eight columns, but a left factor's has four of every 16.
template <class T>
INLINE u32 adjacent_bytes(const T (&own)[4]) {
  const u32 word = u8(own[0]) | u8(own[1]) << 8 | u8(own[2]) << 16 | u32(u8(own[3])) << 24;
  const u32 source = threadIdx.x % 2 * 2;
  return __byte_perm(__shfl_sync(~0u, word, source, 4), __shfl_sync(~0u, word, source + 1, 4),
                     threadIdx.x % 4 < 2 ? 0x5410 : 0x7632);
}

#define INTEGER_MMA(types)                                             \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types                   \
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
      : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class A, class B>
INLINE void integer_mma(i32* upper, i32* lower, const u32* a, const u32* b) {
  constexpr bool is_a_signed = A(-1) < 1, is_b_signed = B(-1) < 1;
  if (is_a_signed && is_b_signed) INTEGER_MMA("s8.s8");
  if (is_a_signed && !is_b_signed) INTEGER_MMA("s8.u8");
  if (!is_a_signed && is_b_signed) INTEGER_MMA("u8.s8");
  if (!is_a_signed && !is_b_signed) INTEGER_MMA("u8.u8");
}

template <class A, class B, int width, int depth, int size, class Layout, class Left, int rows>
INLINE void dot_of_integers(i32 (&sum)[size], Layout layout, const Left& a,
                            InShared<rows, true> b) {
  constexpr int slots = width / 4, bands = size / slots / 2;
  UNROLL for (int k = 0; k < depth; k += 16) {
    u32 left[bands][4];
    UNROLL for (int band = 0; band < bands; ++band) {
      left_fragment<depth>(left[band], a, band, band * Layout::period + layout.first_row(), k);
    }
    UNROLL for (int n = 0; n < width; n += 16) {
      u32 right[4];
      load_blocks<rows, false, false>(right, b.offset, layout.first_column(width) + n, k);
      UNROLL for (int i = 0; i < 2 * bands; ++i) {
        if (n + i % 2 * 8 >= width) continue;
        i32* upper = sum + i / 2 * 2 * slots + n / 4 + i % 2 * 2;
        integer_mma<A, B>(upper, upper + slots, left[i / 2], right + i % 2 * 2);
      }
    }
  }
}

// Sets each sum to `step(left, right, sum)`, at each depth from `first` up to `end`. Slots past the
// edge read what is at the edge.
template <class A, class B, int rows, int columns, int slots, class Sum, int size, class Layout,
          class Left, class Right, class Step>
INLINE void for_each_product(Sum (&sum)[size], Layout layout, int width, Left a, Right b, int first,
                             int end, Step step) {
  constexpr bool fills_rows = rows % Layout::period == 0;
  constexpr bool fills_columns = columns == slots * 4 * Layout::warps_across;
  _Pragma("unroll 1") for (int k = first; k < end; ++k) {
    FOR_SLOTS(size / slots, slots, 1) {
      const int row = layout.row(r), column = layout.column(c, width);
      sum[r * slots + c] =
          step(factor_at<A>(a, fills_rows ? row : minimum(row, rows - 1), k),
               factor_at<B>(b, k, fills_columns ? column : minimum(column, columns - 1)),
               sum[r * slots + c]);
    }
  }
}

// This thread's elements of eight rows of a left factor, or of a right one's transpose, from depth
// `k` on. Any order of the depth will do that both factors share, and this one meets no bank twice,
// whichever way a factor lies.
template <int count, int rows, bool transposed>
INLINE void load_words(u32 (&to)[count], InShared<rows, transposed> x, u32 first, u32 k) {
  const u32 line = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
  UNROLL for (int i = 0; i < count; ++i) {
    const u32 step = (i ^ lane % 2) * 4 + lane;
    const u32 row = transposed ? k : first, column = transposed ? first : k;
    const u32 own = transposed ? lane * 128 + (i % 2 ^ lane % 2) * 512 + (line * 4 ^ step % 8 * 16)
                               : line * 128 + (step * 4 ^ line * 16);
    const char* from = shared + x.offset + (own ^ column % 32 * 4);
    to[i] = *reinterpret_cast<const u32*>(from + column / 32 * (rows * 128) + row * 128 +
                                          (transposed ? i / 2 * 1024 : 0));
  }
}

template <int width, int depth, int size, class Layout, class Left, class Right>
INLINE void dot_in_tf32(f32 (&sum)[size], Layout layout, Left a, Right b) {
  constexpr int slots = width / 4, bands = size / slots / 2;
  const InShared<Right::rows, !Right::transposed> columns{b.offset};
  UNROLL for (int k = 0; k < depth; k += 8) {
    u32 left[2 * bands][2];
    UNROLL for (int r = 0; r < 2 * bands; ++r) {
      load_words(left[r], a, r / 2 * Layout::period + r % 2 * 8 + layout.first_row(), k);
    }
    UNROLL for (int n = 0; n < width; n += 8) {
      u32 right[2];
      load_words(right, columns, layout.first_column(width) + n, k);
      UNROLL for (int r = 0; r < 2 * bands; r += 2) {
        f32 *upper = sum + r * slots + n / 4, *lower = upper + slots;
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
            "{%8,%9}, {%0,%1,%2,%3};"
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
            : "r"(left[r][0]), "r"(left[r + 1][0]), "r"(left[r][1]), "r"(left[r + 1][1]),
              "r"(right[0]), "r"(right[1]));
      }
    }
  }
}

// From 2^-48 up to 2^48, no part of a product that counts is subnormal, and no sum overflows.
INLINE bool is_moderate(u32 bits) { return bits * 2 - ((127u - 48) << 24) < 96u << 24; }

// Three bf16 add up to an f32 exactly. A value that is not moderate becomes 0, and leaves its bits
// in `left_out`.
template <int size>
INLINE void split_words(u32 (&parts)[3][size], int first, const u32 (&words)[4], u32& left_out) {
  f32 rest[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 kept = is_moderate(words[i]) ? words[i] : 0;
    left_out |= words[i] ^ kept;
    rest[i] = bitcast<f32>(kept);
  }
  UNROLL for (int part = 0; part < 3; ++part) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 both = nearest_pair_bf16(rest[2 * i], rest[2 * i + 1]);
      parts[part][first + i * size / 2] = both;
      rest[2 * i] -= bitcast<f32>(both << 16);
      rest[2 * i + 1] -= bitcast<f32>(both & 0xffff0000);
    }
  }
}

// The six largest of the nine products of parts, the small ones first. The order treats both
// factors alike, so that a dot and its transpose give the same bits.
INLINE void add_products_of_parts(f32* upper, f32* lower, const u32 (&a)[3][4],
                                  const u32 (&b)[3][2]) {
  f32 x[4] = {}, y[4] = {};
  UNROLL for (int part = 2; part > 0; --part) {
    mma<true>(x, x + 2, a[part], b[0]);
    mma<true>(y, y + 2, a[0], b[part]);
  }
  UNROLL for (int i = 0; i < 4; ++i) x[i] += y[i];
  mma<true>(x, x + 2, a[1], b[1]);
  mma<true>(x, x + 2, a[0], b[0]);
  UNROLL for (int i = 0; i < 4; ++i)(i < 2 ? upper : lower)[i % 2] += x[i];
}

// Tensor cores take the products of moderate values, and fma all others. So what an element of the
// result comes to depends on its own row and column alone.
template <int rows, int columns, int width, int depth, int size, class Layout, class Left,
          class Right>
INLINE void dot_by_splitting(f32 (&sum)[size], Layout layout, Left a, Right b) {
  constexpr int slots = width / 4, bands = size / slots / 2;
  const InShared<Right::rows, !Right::transposed> b_by_columns{b.offset};
  _Pragma("unroll 1") for (int k = 0; k < depth; k += 16) {
    u32 words[4], left[bands][3][4], left_out = 0;
    UNROLL for (int r = 0; r < 2 * bands; ++r) {
      load_words(words, a, r / 2 * Layout::period + r % 2 * 8 + layout.first_row(), k);
      split_words(left[r / 2], r % 2, words, left_out);
    }
    UNROLL for (int n = 0; n < width; n += 8) {
      u32 right[3][2];
      load_words(words, b_by_columns, layout.first_column(width) + n, k);
      split_words(right, 0, words, left_out);
      UNROLL for (int band = 0; band < bands; ++band) {
        f32* upper = sum + 2 * band * slots + n / 4;
        add_products_of_parts(upper, upper + slots, left[band], right);
      }
    }
    // The sign of a zero does not count.
    if (!__any_sync(~0u, left_out * 2 != 0)) continue;
    // Hidden from NVRTC, the addresses of this rare path take no registers from the usual one.
    for_each_product<u32, u32, rows, columns, slots>(
        sum, Layout{opaque(layout.thread)}, width, a, b, k, k + 16, [](u32 x, u32 y, f32 total) {
          const bool is_done = is_moderate(x) & is_moderate(y);
          return is_done ? total : fmaf(bitcast<f32>(x), bitcast<f32>(y), total);
        });
  }
}
