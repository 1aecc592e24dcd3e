// mma.sync on f16, with a right factor of 8-bit floats that is widened on its way to the registers.

// This thread's part of 16 x 16 of the right factor, from depth `k` and `column` on: two pairs that
// lie 8 apart along the depth, and the same 8 columns further.
template <int rows>
INLINE void load_byte_pairs(u16 (&to)[4], InShared<rows, true> b, u32 k, u32 column) {
  const u32 line = threadIdx.x % 32 / 4, own = line * (128 + 16) + threadIdx.x % 4 * 2;
  const char* first = shared + b.offset + (own ^ k % 128) + (k / 128 * rows + column) * 128;
  UNROLL for (int i = 0; i < 4; ++i) {
    to[i] = *reinterpret_cast<const u16*>(first + i / 2 * 1024 + i % 2 * 8);
  }
}

// ldmatrix transposes pairs of bytes, so line g of the warp gets columns 2g and 2g + 1, where it
// needs g and g + 8. Half of the lines send their even column first, and half their odd one.
template <int rows>
INLINE void load_byte_pairs(u16 (&to)[4], InShared<rows, false> b, u32 k, u32 column) {
  const u32 lane = threadIdx.x % 32, own = lane % 16 * 128 + lane % 8 * 16;
  u32 near, far;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
      : "=r"(near), "=r"(far)
      : "r"(shared_address(b.offset) + (own ^ column % 128) + (column / 128 * rows + k) * 128)
      : "memory");
  const u32 first_sent = lane < 16 ? 0x6420 : 0x7531;
  const bool is_odd = lane & 4;
  const u32 source = lane / 8 * 4 + lane % 4 + is_odd * 16;
  const u32 x = __shfl_sync(~0u, __byte_perm(near, far, first_sent), source);
  const u32 y = __shfl_sync(~0u, __byte_perm(near, far, first_sent ^ 0x1111), source ^ 16);
  const u32 words[2] = {is_odd ? y : x, is_odd ? x : y};
  UNROLL for (int i = 0; i < 4; ++i) to[i] = words[i / 2] >> i % 2 * 16;
}

// As dot_by_mma_sync. `widen` turns two adjacent bytes into two f16.
template <int width, int depth, int size, class Layout, class Left, class Right, class Widen>
INLINE void dot_by_widening(f32 (&sum)[size], Layout layout, const Left& a, Right b, Widen widen) {
  constexpr int slots = width / 4, bands = size / slots / 2;
  UNROLL for (int k = 0; k < depth; k += 16) {
    u32 left[bands][4];
    UNROLL for (int band = 0; band < bands; ++band) {
      left_fragment<depth>(left[band], a, band, band * Layout::period + layout.first_row(), k);
    }
    UNROLL for (int n = 0; n < width; n += 16) {
      u16 pairs[4];
      load_byte_pairs(pairs, b, k, layout.first_column(width) + n);
      const u32 right[4] = {widen(pairs[0]), widen(pairs[1]), widen(pairs[2]), widen(pairs[3])};
      UNROLL for (int i = 0; i < 2 * bands; ++i) {
        if (n + i % 2 * 8 >= width) continue;
        f32* upper = sum + i / 2 * 2 * slots + n / 4 + i % 2 * 2;
        mma<false>(upper, upper + slots, left[i / 2], right + i % 2 * 2);
      }
    }
  }
}
