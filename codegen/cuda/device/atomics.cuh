// Atomic updates that give the element's old value, or 0 outside the mask.

// For what the GPU has an instruction for.
template <class T, class Update>
INLINE T fetch_by_instruction(char* base, i64 offset, bool mask, T value, Update update) {
  return mask ? T(update(reinterpret_cast<T*>(base) + offset, value)) : T(0);
}

// For the rest. A narrow element is swapped with the aligned word that holds it. Nothing is written
// if the element would stay as it is, as it mostly does under min and max.
template <class T, class Combine>
INLINE T fetch_by_swapping(char* base, i64 offset, bool mask, T value, Combine combine) {
  typedef typename Word<sizeof(T) == 8>::type Bits;
  if (!mask) return T(0);
  char* element = base + offset * sizeof(T);
  const int byte = sizeof(T) < 4 ? u64(element) % 4 : 0;
  Bits* word = reinterpret_cast<Bits*>(element - byte);
  for (Bits seen = *static_cast<volatile Bits*>(word);;) {
    T old;
    Bits next;
    if constexpr (sizeof(T) < 4) {
      old = T(seen >> 8 * byte);
      next = seen ^ BITS(old ^ combine(old, value)) << 8 * byte;
    } else {
      old = bitcast<T>(seen);
      next = bitcast<Bits>(combine(old, value));
    }
    if (next == seen) return old;
    const Bits found = atomicCAS(word, seen, next);
    if (found == seen) return old;
    seen = found;
  }
}

INLINE f16 add_f16_atomically(f16* element, f16 value) {
  asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(value) : "l"(element) : "memory");
  return value;
}

INLINE bf16 add_bf16_atomically(bf16* element, bf16 value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("atom.add.noftz.bf16 %0, [%1], %0;" : "+h"(value) : "l"(element) : "memory");
  return value;
#else
  return fetch_by_swapping(reinterpret_cast<char*>(element), 0, true, value, [](bf16 a, bf16 b) {
    return nearest_bf16(widen_bf16(a) + widen_bf16(b));
  });
#endif
}
