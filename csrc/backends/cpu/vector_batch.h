// Several SIMD vectors, to all of which each operation is applied before the next one begins.
//
// A function such as exp is one long chain of dependent instructions. A CPU's scheduler holds only
// a few such chains at a time if they follow one another, so the chains are interleaved instead.
#pragma once

#include "backends/cpu/simd_math.h"

namespace survext::SURVEXT_TARGET {

template <class opmath_t, int kCount>
struct VectorBatch {
  using V = Vector<opmath_t>;
  static constexpr int kElementCount = kCount * kLanes<opmath_t>;

  V vectors[kCount];

  VectorBatch() = default;

  // Implicit, so that a scalar can be an operand.
  SURVEXT_INLINE VectorBatch(opmath_t x) {
    SURVEXT_UNROLL
    for (V& vector : vectors) vector = splat(x);
  }

  // Returns the batch of get_vector(j), for each j < kCount.
  template <class GetVector>
  static SURVEXT_INLINE VectorBatch generate(GetVector get_vector) {
    VectorBatch batch;
    SURVEXT_UNROLL
    for (int j = 0; j < kCount; ++j) batch.vectors[j] = get_vector(j);
    return batch;
  }

  // As `load` in simd.h, for kElementCount elements.
  template <class T>
  static SURVEXT_INLINE VectorBatch load_from(const T* address) {
    return generate([=](int j) { return load(address + j * kLanes<opmath_t>); });
  }

  template <class T>
  static SURVEXT_INLINE VectorBatch load_from(const T* address, const T* end) {
    if (SURVEXT_LIKELY(end - address >= kElementCount)) return load_from(address);
    T buffer[kElementCount] = {};
    copy_bytes(buffer, address, (end - address) * sizeof(T));
    return load_from(buffer);
  }

  SURVEXT_INLINE V operator[](int j) const { return vectors[j]; }

  SURVEXT_INLINE V add_vectors() const {
    V sum = vectors[0];
    SURVEXT_UNROLL
    for (int j = 1; j < kCount; ++j) sum += vectors[j];
    return sum;
  }

  using Operand = const VectorBatch&;

  friend SURVEXT_INLINE VectorBatch operator+(Operand a, Operand b) {
    return generate([&](int j) { return a[j] + b[j]; });
  }
  friend SURVEXT_INLINE VectorBatch operator-(Operand a, Operand b) {
    return generate([&](int j) { return a[j] - b[j]; });
  }
  friend SURVEXT_INLINE VectorBatch operator*(Operand a, Operand b) {
    return generate([&](int j) { return a[j] * b[j]; });
  }
  friend SURVEXT_INLINE VectorBatch operator/(Operand a, Operand b) {
    return generate([&](int j) { return a[j] / b[j]; });
  }
  friend SURVEXT_INLINE VectorBatch operator-(Operand a) {
    return generate([&](int j) { return -a[j]; });
  }
  friend SURVEXT_INLINE VectorBatch min(Operand a, Operand b) {
    return generate([&](int j) { return SURVEXT_TARGET::min(a[j], b[j]); });
  }
  friend SURVEXT_INLINE VectorBatch max(Operand a, Operand b) {
    return generate([&](int j) { return SURVEXT_TARGET::max(a[j], b[j]); });
  }
};

// As `store` in simd.h.
template <class T, int kCount>
SURVEXT_INLINE void store_batch(T* address, const VectorBatch<opmath_type<T>, kCount>& x) {
  SURVEXT_UNROLL
  for (int j = 0; j < kCount; ++j) store(address + j * kLanes<opmath_type<T>>, x[j]);
}

template <class T, int kCount>
SURVEXT_INLINE void store_batch(T* address, const T* end,
                                const VectorBatch<opmath_type<T>, kCount>& x) {
  constexpr int kElementCount = VectorBatch<opmath_type<T>, kCount>::kElementCount;
  if (SURVEXT_LIKELY(end - address >= kElementCount)) return store_batch(address, x);
  T buffer[kElementCount];
  store_batch(buffer, x);
  copy_bytes(address, buffer, (end - address) * sizeof(T));
}

template <class opmath_t, int kCount>
struct SimdMath<VectorBatch<opmath_t, kCount>> {
  using Batch = VectorBatch<opmath_t, kCount>;

  static SURVEXT_INLINE Batch exp(const Batch& x) {
    using Exp = SimdExp<opmath_t>;
    const Batch clamped = Batch::generate([&](int j) { return Exp::clamp(x[j]); });
    const Batch rounded = Exp::round_exponent(clamped);
    const Batch series = Exp::evaluate_series(Exp::reduce_argument(clamped, rounded));
    return Batch::generate([&](int j) { return Exp::scale(series[j], rounded[j], x[j]); });
  }
};

}  // namespace survext::SURVEXT_TARGET
