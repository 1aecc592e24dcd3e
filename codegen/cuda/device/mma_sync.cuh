// Dots that a warp computes by itself: by ldmatrix and mma.sync, or by fma.

// The four 8x8 blocks of the 16x16 at (row, column) of a stored tile. Register 1 is the block
// below register 0 if `down_first`, and the one to its right otherwise.
template <int rows, bool down_first, bool transposed>
INLINE void load_blocks(u32 (&to)[4], int tile, int row, int column) {
  const u32 lane = threadIdx.x % 32;
  const u32 down = down_first ? lane / 8 % 2 : lane / 16,
            across = down_first ? lane / 16 : lane / 8 % 2;
  const u32 own = (down * 8 + lane % 8) * 128 + (across ^ lane % 8) * 16;
  const u32 byte = column * 2;
  const u32 address = shared_address(tile) + (own ^ byte % 128) + (byte / 128 * rows + row) * 128;
  if (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// The left operand's fragment for one band of rows and one step of the depth.
template <int depth, int rows, bool transposed>
INLINE void left_fragment(u32 (&to)[4], InShared<rows, transposed> a, int /*band*/, int row,
                          int k) {
  load_blocks<rows, !transposed, transposed>(to, a.offset, transposed ? k : row,
                                             transposed ? row : k);
}
template <int depth, int size>
INLINE void left_fragment(u32 (&to)[4], const u32 (&pairs)[size], int band, int /*row*/, int k) {
  UNROLL for (int i = 0; i < 4; ++i) to[i] =
      pairs[(2 * band + i % 2) * (depth / 8) + k / 8 + i / 2];
}

#define MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type           \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <bool is_bf16>
INLINE void mma(f32* upper, f32* lower, const u32* a, const u32* b) {
  if (is_bf16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
}

// A warp takes `width` columns.
template <bool is_bf16, int width, int depth, int size, class Layout, class Left, class Right>
INLINE void dot_by_mma_sync(f32 (&sum)[size], Layout layout, const Left& a, Right b) {
  constexpr int slots = width / 4, bands = size / slots / 2;
  UNROLL for (int k = 0; k < depth; k += 16) {
    u32 left[bands][4];
    UNROLL for (int band = 0; band < bands; ++band) {
      left_fragment<depth>(left[band], a, band, band * Layout::period + layout.first_row(), k);
    }
    UNROLL for (int n = 0; n < width; n += 16) {
      u32 right[4];
      constexpr bool by_rows = !Right::transposed;
      const int column = layout.first_column(width) + n;
      load_blocks<Right::rows, by_rows, by_rows>(right, b.offset, by_rows ? k : column,
                                                 by_rows ? column : k);
      UNROLL for (int i = 0; i < 2 * bands; ++i) {
        if (n + i % 2 * 8 >= width) continue;
        f32* upper = sum + i / 2 * 2 * slots + n / 4 + i % 2 * 2;
        mma<is_bf16>(upper, upper + slots, left[i / 2], right + i % 2 * 2);
      }
    }
  }
}

template <class T, class Factor>
INLINE T factor_at(Factor x, int row, int column) {
  const int within = swizzled<T, Factor::rows>(Factor::transposed ? column : row,
                                               Factor::transposed ? row : column);
  return *reinterpret_cast<T*>(shared + x.offset + within);
}

template <class T, int rows, int columns, int depth, int slots, int size, class Layout, class Left,
          class Right, class Widen>
INLINE void dot_by_fma(f32 (&sum)[size], Layout layout, int width, Left a, Right b, Widen widen) {
  // Slots past the edge read what is at the edge.
  constexpr bool fills_rows = rows % Layout::period == 0;
  constexpr bool fills_columns = columns == slots * 4 * Layout::warps_across;
  _Pragma("unroll 4") for (int k = 0; k < depth; ++k) {
    UNROLL for (int r = 0; r < size / slots; ++r) {
      const int row = layout.row(r);
      const f32 left = widen(factor_at<T>(a, fills_rows ? row : minimum(row, rows - 1), k));
      UNROLL for (int c = 0; c < slots; ++c) {
        const int column = layout.column(c, width);
        const f32 right =
            widen(factor_at<T>(b, k, fills_columns ? column : minimum(column, columns - 1)));
        sum[r * slots + c] = fmaf(left, right, sum[r * slots + c]);
      }
    }
  }
}
