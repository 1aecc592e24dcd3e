// wgmma on 8-bit factors. As in typed_dots.cuh, depths are counted in pairs of bytes.

template <int size>
INLINE void pin(i32 (&x)[size]) {
  UNROLL for (int i = 0; i < size; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Starts the bands that `sum` holds, from `band` on, over the depth from `first` up to `end`.
template <class Step, int width, int depth, int period, class Sum, int size, class Left, int rows>
INLINE void start_part(Sum (&sum)[size], Left&& a, InShared<rows, true> b, int band, int row,
                       int column, int first, int end, bool accumulates) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < depth; k += 16) {
    if (k < first || k >= end) continue;
    UNROLL for (int i = 0; i < 2 * size / width; ++i) {
      Step::issue(sum + i * (width / 2),
                  left_operand<depth>(a, band + i, (band + i) * period + row, k),
                  descriptor<false, rows>(b.offset, column, k), accumulates || k > first);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class Step, int width, int depth, int period, int size, class Left, class Right>
INLINE void start_dot(i32 (&sum)[size], Left&& a, Right b, int row, int column, bool accumulates) {
  start_part<Step, width, depth, period>(sum, a, b, 0, row, column, 0, depth, accumulates);
}

// Adds `scale(r, c, 0)` times the product. Tensor cores sum `lap` of the depth at a time, for
// `part` columns of one band, so that this sum fits beside the whole one. While a group adds the
// two, the other group has the tensor cores.
template <class Step, int width, int depth, int period, int part, int lap, int size, class Left,
          class Right, class Scale>
INLINE void promote_dot(f32 (&sum)[size], Left&& a, Right b, int row, int column, Scale scale) {
  f32 partial[part / 2];
  UNROLL for (int band = 0; band < 2 * size / width; ++band) {
    UNROLL for (int n = 0; n < width; n += part) {
      UNROLL for (int k = 0; k < depth; k += lap) {
        pin(partial);
        start_part<Step, part, depth, period>(partial, a, b, band, row, column + n, k, k + lap,
                                              false);
        wait_dots<0>();
        pin(partial);
        // ptxas would multiply two scales before the first wgmma, which would then wait for their
        // loads. It cannot if it adds this to them. No launch has a second row of blocks.
        const f32 late_zero = gridDim.y == 2 ? partial[0] : -0.0f;
        FOR_SLOTS(2, part / 4, 1) {
          f32& total = sum[(2 * band + r) * (width / 4) + n / 4 + c];
          total =
              fmaf(partial[r * (part / 4) + c], scale(2 * band + r, n / 4 + c, late_zero), total);
          asm volatile("" : "+f"(total));
        }
      }
    }
  }
}
