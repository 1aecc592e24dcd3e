// Tiles in shared memory, and the copies that threads make themselves.
INLINE u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }

// A tile is panels of 128-byte rows, whose 16-byte pieces are swizzled so that neither a row nor a
// column of them meets a bank twice. That column has one piece from every `every` rows.
template <class T, int rows, int every = 1>
INLINE int swizzled(int row, int column) {
  const u32 byte = column * sizeof(T);
  if (rows == 1) return byte;
  return byte / 128 * (rows * 128) + row * 128 + (byte % 128 ^ u32(row) / every % 8 * 16);
}

// Each role counts the tiles that pass through a buffer, and that count is a tile's stage.
struct Slot {
  u32 stage;
  int offset;
};

template <int start, int bytes, int depth>
struct Buffer {
  u32 count = 0;

  __device__ Slot at(u32 stage) const { return {stage, int(start + stage % depth * bytes)}; }
  __device__ Slot next() { return at(count++); }
};

// An operand of `dot` in shared memory: a tile of `rows` rows at `offset`, or its transpose.
template <int stored_rows, bool is_transposed>
struct InShared {
  static constexpr int rows = stored_rows;
  static constexpr bool transposed = is_transposed;
  int offset;
};

// NVRTC would otherwise keep a register for each constant distance from this offset.
INLINE int as_base(int offset) {
  asm("" : "+r"(offset));
  return offset;
}

INLINE int opaque(int x) {
  asm volatile("" : "+r"(x));
  __builtin_assume(x >= 0 && x < 1024);
  return x;
}

template <class T, int count>
INLINE void copy_async(int to, const char* base, i64 offset, bool mask) {
  constexpr int bytes = count * sizeof(T);
  const char* from = base + offset * sizeof(T);
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(mask ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(bytes), "r"(mask ? bytes : 0)
                 : "memory");
  }
}
template <class T, int count>
INLINE void copy_now(int to, const char* base, i64 offset, bool mask) {
  *reinterpret_cast<T*>(shared + to) = read<T>(base, offset, mask);
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending>
INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Puts a 16-bit tile that is held two columns to a register into shared memory.
template <bool has_stmatrix, int rows, int width, int size, class Layout>
INLINE void store_pairs(int tile, const u32 (&pairs)[size], Layout layout) {
  constexpr int across = width / 8;
  const int own =
      has_stmatrix ? swizzled<u16, rows>(layout.first_row() + layout.thread % 16,
                                         layout.first_column(width) + layout.thread % 32 / 16 * 8)
                   : swizzled<u16, rows>(layout.row(0), layout.column(0, width));
  UNROLL for (int band = 0; band < size / across / 2; ++band) {
    UNROLL for (int c = 0; c < across; c += has_stmatrix ? 2 : 1) {
      const u32* from = pairs + 2 * band * across + c;
      const int within = tile + (own ^ c % 8 * 16),
                panel = (c / 8 * rows + band * Layout::period) * 128;
      if constexpr (has_stmatrix) {
        // Hidden from NVRTC, the address serves every panel, with a constant offset.
        u32 address = shared_address(within);
        asm("" : "+r"(address));
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address + panel),
            "r"(from[0]), "r"(from[across]), "r"(from[1]), "r"(from[across + 1])
            : "memory");
      } else {
        *reinterpret_cast<u32*>(shared + within + panel) = from[0];
        *reinterpret_cast<u32*>(shared + within + panel + 8 * 128) = from[across];
      }
    }
  }
}

// The reverse, for a tile whose rows each lie in one warp.
template <int rows, int depth, int size, class Layout>
INLINE void load_pairs(u32 (&pairs)[size], int tile, Layout layout) {
  UNROLL for (int band = 0; band < size / (depth / 4); ++band) {
    UNROLL for (int k = 0; k < depth; k += 16) {
      u32* to = pairs + band * (depth / 4) + k / 8;
      const int row = band * Layout::period + layout.first_row() + layout.thread % 16;
      const int column = k + layout.thread % 32 / 16 * 8;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to[0]), "=r"(to[depth / 8]), "=r"(to[1]), "=r"(to[depth / 8 + 1])
                   : "r"(shared_address(tile + swizzled<u16, rows>(row, column)))
                   : "memory");
    }
  }
}
