// SIMD vectors of the target's width, on the GCC and Clang vector extensions.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "core/half.h"

namespace survext::SURVEXT_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class opmath_t>
constexpr int kLanes = kVectorBytes / sizeof(opmath_t);

template <class T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T, int kCount = kLanes<T>>
using Vector = typename VectorType<T, kCount>::type;

template <class opmath_t>
SURVEXT_INLINE Vector<opmath_t> splat(opmath_t x) {
  return x - Vector<opmath_t>{};  // Unlike adding 0, this is free.
}

// Returns x. If GCC knew that x is a constant, it would compile min(y, x) as a compare and a blend.
template <class V>
SURVEXT_INLINE V hide_constant(V x) {
#ifdef __x86_64__
  asm("" : "+x"(x));
#endif
  return x;
}

// 0, 1, 2, ...
template <class opmath_t>
SURVEXT_INLINE Vector<opmath_t> get_lane_indices() {
  Vector<opmath_t> indices;
  for (int lane = 0; lane < kLanes<opmath_t>; ++lane) indices[lane] = lane;
  return indices;
}

template <class Mask>
SURVEXT_INLINE bool is_any_set(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask)) != 0;
#else
  const auto halves = bit_cast<Vector<uint64_t>>(mask);
  return (halves[0] | halves[1]) != 0;
#endif
}

template <class opmath_t, int kCount = kLanes<opmath_t>>
SURVEXT_INLINE opmath_t sum_lanes(Vector<opmath_t, kCount> x) {
  if constexpr (kCount == 2) {
    return x[0] + x[1];
  } else {
    struct Halves {
      Vector<opmath_t, kCount / 2> low, high;
    };
    const auto halves = bit_cast<Halves>(x);
    return sum_lanes<opmath_t, kCount / 2>(halves.low + halves.high);
  }
}

// Loads and stores need no alignment, and convert between T and opmath_type<T>.
template <class V>
SURVEXT_INLINE V load_bytes(const void* address) {
  V x;
  memcpy(&x, address, sizeof(V));
  return x;
}

template <class T>
SURVEXT_INLINE Vector<opmath_type<T>> load(const T* address) {
  if constexpr (std::is_floating_point_v<T>) {
    return load_bytes<Vector<T>>(address);
  } else {
    const auto halves = load_bytes<Vector<uint16_t, kLanes<float>>>(address);
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, Float16>) return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
    const auto bits = Vector<uint32_t>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(__AVX2__)
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(__m128i(halves));
    const auto bits = Vector<uint32_t>(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
    const auto bits = __builtin_convertvector(halves, Vector<uint32_t>);
#endif
    return T::template decode<Vector<float>>(bits);
  }
}

template <class T>
SURVEXT_INLINE auto to_elements(Vector<opmath_type<T>> x) {
  if constexpr (std::is_floating_point_v<T>) return x;
#if defined(__AVX512F__)
  else if constexpr (std::is_same_v<T, Float16>) return _mm512_maskz_cvtps_ph(0xffff, x, 0);
#elif defined(__AVX2__)
  else if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtps_ph(x, 0);
#endif
  else {
    return __builtin_convertvector(T::template encode<Vector<uint32_t>>(x),
                                   Vector<uint16_t, kLanes<float>>);
  }
}

template <class T>
SURVEXT_INLINE void store(T* address, Vector<opmath_type<T>> x) {
  const auto elements = to_elements<T>(x);
  memcpy(address, &elements, sizeof(elements));
}

SURVEXT_COLD void copy_bytes(void* destination, const void* source, size_t bytes) {
  memcpy(destination, source, bytes);
}

// These two access no memory at or past `end`. The missing lanes are loaded as 0.
template <class T>
SURVEXT_INLINE Vector<opmath_type<T>> load(const T* address, const T* end) {
  constexpr int lanes = kLanes<opmath_type<T>>;
  if (SURVEXT_LIKELY(end - address >= lanes)) return load(address);
  T buffer[lanes] = {};
  copy_bytes(buffer, address, (end - address) * sizeof(T));
  return load(buffer);
}

template <class T>
SURVEXT_INLINE void store(T* address, const T* end, Vector<opmath_type<T>> x) {
  constexpr int lanes = kLanes<opmath_type<T>>;
  if (SURVEXT_LIKELY(end - address >= lanes)) return store(address, x);
  T buffer[lanes];
  store(buffer, x);
  copy_bytes(address, buffer, (end - address) * sizeof(T));
}

}  // namespace survext::SURVEXT_TARGET
