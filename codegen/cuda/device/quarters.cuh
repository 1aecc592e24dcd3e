// The 8-bit floats. A GPU converts two at a time: to f16, and from f32.
typedef unsigned char f8e4m3;
typedef unsigned char f8e5m2;

// sm_89 has the instructions, but CUDA 12.0 offers them only from sm_90.
#define CONVERTS_QUARTERS  \
  (__CUDA_ARCH__ >= 900 || \
   (__CUDA_ARCH__ == 890 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ > 0)))

// An f8e5m2 is the upper byte of an f16.
INLINE u32 f16_pair_of_f8e5m2(u16 pair) { return __byte_perm(pair, 0, 0x1404); }

INLINE u32 f16_pair_of_f8e4m3(u16 pair) {
  u32 both;
#if CONVERTS_QUARTERS
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(pair));
#else
  // With the mantissas lined up, an f16 is 256 times too small. Only a NaN's code carries into the
  // exponent's highest bit when 1 is added to it, and that bit makes the f16 a NaN too.
  const u32 upper = f16_pair_of_f8e5m2(pair), codes = upper >> 1 & 0x3f803f80;
  const u32 small = upper & 0x80008000 | codes | (codes + 0x00800080) & 0x40004000;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(both) : "r"(small), "r"(0x5c005c00));
#endif
  return both;
}

// What cvt.rn.satfinite does, for GPUs without it.
template <int mantissa_bits, int bias, u32 largest_code>
INLINE u32 nearest_finite_quarter(f32 x) {
  constexpr int dropped = 23 - mantissa_bits;
  constexpr u32 rebias = (127 - bias) << 23;
  const u32 bits = bitcast<u32>(fabsf(x));
  const u32 normal = (bits - rebias + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  // The last bit of this sum is worth one subnormal step, so the addition does the rounding.
  const f32 anchor = bitcast<f32>(rebias + ((1 + dropped) << 23));
  const u32 subnormal = bitcast<u32>(fabsf(x) + anchor) & 0x7f;
  const u32 code = bits < rebias + (1 << 23) ? subnormal : minimum(normal, largest_code);
  return x != x ? 0x7f : code | bitcast<u32>(x) >> 24 & 0x80;
}

INLINE u16 nearest_pair_f8e4m3(f32 low, f32 high) {
#if CONVERTS_QUARTERS
  u16 both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  return both;
#else
  return nearest_finite_quarter<3, 7, 0x7e>(low) | nearest_finite_quarter<3, 7, 0x7e>(high) << 8;
#endif
}

INLINE u16 nearest_pair_f8e5m2(f32 low, f32 high) {
  u16 both;
#if CONVERTS_QUARTERS
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
#else
  both = nearest_finite_quarter<2, 15, 0x7b>(low) | nearest_finite_quarter<2, 15, 0x7b>(high) << 8;
#endif
  // An infinity has come out as the largest value, whose code is one below its own.
  const f32 infinity = bitcast<f32>(0x7f800000u);
  if (fabsf(low) == infinity) both += 1;
  if (fabsf(high) == infinity) both += 0x100;
  return both;
}

// An element of an array is widened with its neighbour, whose own conversion is then the same
// instruction, which the compiler keeps once.
#define QUARTER_CASTS(T)                                              \
  INLINE f16 f16_of_##T(T x) { return f16_pair_of_##T(x); }           \
  template <int count>                                                \
  INLINE f16 f16_of_##T(const T(&x)[count], int i) {                  \
    const u16 pair = x[i & ~1] | x[(i | 1) < count ? i | 1 : i] << 8; \
    return f16_pair_of_##T(pair) >> i % 2 * 16;                       \
  }                                                                   \
  INLINE f32 widen_##T(T x) { return widen_f16(f16_of_##T(x)); }      \
  INLINE T nearest_##T(f32 x) { return nearest_pair_##T(x, 0); }      \
  template <int count>                                                \
  INLINE void nearest_##T(T(&to)[count], const f32(&x)[count]) {      \
    UNROLL for (int i = 0; i + 1 < count; i += 2) {                   \
      const u16 pair = nearest_pair_##T(x[i], x[i + 1]);              \
      to[i] = pair;                                                   \
      to[i + 1] = pair >> 8;                                          \
    }                                                                 \
    if (count % 2 != 0) to[count - 1] = nearest_##T(x[count - 1]);    \
  }

QUARTER_CASTS(f8e4m3)
QUARTER_CASTS(f8e5m2)

// What read_pairs and split_pairs are for 16-bit elements.
template <int count>
INLINE void read_quads(u32* to, const char* base, i64 offset, bool mask) {
  Packet<u32, count / 4> packet = {};
  if (mask) packet = *reinterpret_cast<const Packet<u32, count / 4>*>(base + offset);
  UNROLL for (int i = 0; i < count / 4; ++i) to[i] = packet.lane[i];
}
template <int size>
INLINE void split_quads(u8 (&to)[4 * size], const u32 (&quads)[size]) {
  UNROLL for (int i = 0; i < 4 * size; ++i) to[i] = quads[i / 4] >> i % 4 * 8;
}

// Puts the four low halves first, and then the four high ones.
INLINE void join_halves(u32 (&x)[4]) {
  const u32 a = x[0], b = x[1], c = x[2], d = x[3];
  x[0] = __byte_perm(a, b, 0x5410);
  x[1] = __byte_perm(c, d, 0x5410);
  x[2] = __byte_perm(a, b, 0x7632);
  x[3] = __byte_perm(c, d, 0x7632);
}
