// Vectorized access to global memory, and the address helpers of the matrix kernels.
#pragma once

#include "core/views.h"

namespace survext::SURVEXT_TARGET {

constexpr int kVecSize = 4;

constexpr size_t get_vector_alignment(size_t bytes) { return bytes < 16 ? bytes : 16; }

// kSize consecutive elements at an aligned address, which one instruction moves for each 16 bytes.
template <class T, int kSize = kVecSize>
struct alignas(get_vector_alignment(kSize * sizeof(T))) AlignedVector {
  T elements[kSize];

  static SURVEXT_INLINE AlignedVector load(const T* address) {
    const Storage storage = *reinterpret_cast<const Storage*>(address);
    return bit_cast<AlignedVector>(storage);
  }

  SURVEXT_INLINE void store(T* address) const {
    *reinterpret_cast<Storage*>(address) = bit_cast<Storage>(*this);
  }

  SURVEXT_INLINE opmath_type<T> operator[](int j) const { return to_opmath(elements[j]); }

 private:
  // 16-bit elements are loaded in pairs. Otherwise the compiler unpacks each vector as soon as it
  // is loaded, which serializes the loads.
  using Register = std::conditional_t<sizeof(T) == 2 && kSize % 2 == 0, uint32_t, T>;
  struct alignas(get_vector_alignment(kSize * sizeof(T))) Storage {
    Register registers[kSize * sizeof(T) / sizeof(Register)];
  };
};

// Whether every row of `matrix` is a sequence of AlignedVector<T, kSize>.
template <class T, int kSize = kVecSize>
bool has_aligned_rows(const MatrixView& matrix) {
  constexpr int kAlignment = alignof(AlignedVector<T, kSize>);
  return matrix.column_stride == 1 && matrix.column_count % kSize == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % kAlignment == 0 &&
         matrix.row_stride * sizeof(T) % kAlignment == 0;
}

// `address += stride`, in a form that the compiler cannot turn into a 64-bit multiplication for
// each address of an unrolled loop.
template <class T>
SURVEXT_INLINE void advance(T*& address, int64_t stride) {
  address += stride;
#ifdef __CUDACC__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
}

SURVEXT_INLINE void prefetch_l1([[maybe_unused]] const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

inline MatrixView transpose(const MatrixView& matrix) {
  return {matrix.data,          matrix.column_count, matrix.row_count,
          matrix.column_stride, matrix.row_stride,   matrix.dtype};
}

}  // namespace survext::SURVEXT_TARGET
