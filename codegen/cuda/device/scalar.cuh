// The kernel language's types and arithmetic. Nothing here traps, or depends on the GPU.
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned short f16;
typedef unsigned short bf16;
typedef float f32;
typedef double f64;

#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class To, class From>
INLINE To bitcast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

INLINE f32 widen_bf16(bf16 x) { return bitcast<f32>(u32(x) << 16); }
INLINE f32 widen_f16(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}
INLINE f16 nearest_f16(f32 x) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}
INLINE bf16 nearest_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
  bf16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
#else
  const u32 bits = bitcast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

template <class To, class From>
INLINE To saturate(From x, To lowest, To highest) {
  return x != x ? 0 : x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
}

// The unsigned type in which arithmetic on T wraps.
template <bool is_wide>
struct Word {
  typedef u32 type;
};
template <>
struct Word<true> {
  typedef u64 type;
};
#define WRAP(x) typename Word<sizeof(T) == 8>::type(x)
#define WIDTH (8 * sizeof(T))
#define BITS(x) (WRAP(x) & WRAP(~0ull >> (64 - WIDTH)))
#define INTEGER      \
  template <class T> \
  INLINE T

// ptxas takes -(-32768) in 16 bits for 32768 once it is widened again, so narrow arithmetic is
// done in 32 bits, where the optimizer cannot narrow it.
template <class T, class Wide>
INLINE T wrapped(Wide x) {
  if constexpr (sizeof(T) < 4) asm("" : "+r"(x));
  return x;
}

INTEGER negate(T a) { return wrapped<T>(0 - WRAP(a)); }
INTEGER add(T a, T b) { return wrapped<T>(WRAP(a) + WRAP(b)); }
INTEGER subtract(T a, T b) { return wrapped<T>(WRAP(a) - WRAP(b)); }
INTEGER multiply(T a, T b) { return wrapped<T>(WRAP(a) * WRAP(b)); }
INTEGER divide(T a, T b) { return b == 0 ? 0 : T(-1) < 1 && b == T(-1) ? negate(a) : a / b; }
INTEGER modulo(T a, T b) { return b == 0 ? a : T(-1) < 1 && b == T(-1) ? 0 : a % b; }
INTEGER shift_left(T a, T b) { return BITS(b) < WIDTH ? WRAP(a) << b : 0; }
INTEGER shift_right(T a, T b) { return BITS(b) < WIDTH ? a >> b : a >> (WIDTH - 1) >> 1; }
INTEGER magnitude(T a) { return a < 1 ? negate(a) : a; }
INTEGER minimum(T a, T b) { return a < b ? a : b; }
INTEGER maximum(T a, T b) { return a < b ? b : a; }
INTEGER popcount(T a) { return __popcll(BITS(a)); }
INTEGER leading_zeros(T a) { return __clzll(BITS(a)) - (64 - WIDTH); }
INTEGER multiply_high(T a, T b) {
  if constexpr (sizeof(T) == 8) {
    return T(-1) < 1 ? __mul64hi(a, b) : __umul64hi(a, b);
  } else {
    return u64(a) * u64(b) >> WIDTH;
  }
}

// A NaN wins, and -0 is less than +0.
INLINE f64 minimum(f64 a, f64 b) { return a != a || b != b ? a + b : fmin(a, b); }
INLINE f64 maximum(f64 a, f64 b) { return a != a || b != b ? a + b : fmax(a, b); }
#if __CUDA_ARCH__ >= 800
INLINE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
INLINE f32 minimum(f32 a, f32 b) { return a != a || b != b ? a + b : fminf(a, b); }
INLINE f32 maximum(f32 a, f32 b) { return a != a || b != b ? a + b : fmaxf(a, b); }
#endif

// Memory holds a bool as a byte, and any byte but 0 is true.
template <class T>
struct Stored {
  typedef T type;
};
template <>
struct Stored<bool> {
  typedef u8 type;
};

template <class T>
INLINE T read(const char* base, i64 offset, bool mask) {
  // In bytes, a stride that is a factor of the offset is scaled once, and not for each element.
  const char* from = base + offset * sizeof(T);
  return mask ? T(*reinterpret_cast<const typename Stored<T>::type*>(from)) : T(0);
}
template <class T>
INLINE void write(char* base, i64 offset, bool mask, T value) {
  if (mask) reinterpret_cast<typename Stored<T>::type*>(base)[offset] = value;
}

template <class T>
INLINE void add_atomically(char* base, i64 offset, bool mask, T value) {
  if (mask) atomicAdd(reinterpret_cast<T*>(base) + offset, value);
}
INLINE void add_atomically(char* base, i64 offset, bool mask, i64 value) {
  add_atomically(base, offset, mask, u64(value));
}
