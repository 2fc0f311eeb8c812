// The 16-bit floating types, and their conversion to and from float (round to nearest even).
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/math.h"

namespace survext::SURVEXT_TARGET {

// In `decode` and `encode`, Float and Bits are float and uint32_t, or SIMD vectors of them.
struct BFloat16 {
  uint16_t bits;

  template <class Float, class Bits>
  static SURVEXT_INLINE Float decode(Bits bits) {
    return bit_cast<Float>(bits << 16);
  }

  template <class Bits, class Float>
  static SURVEXT_INLINE Bits encode(Float x) {
    const Bits bits = bit_cast<Bits>(x);
    return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : Bits{} + 0x7fc0u;
  }
};

struct Float16 {
  uint16_t bits;

  template <class Float, class Bits>
  static SURVEXT_INLINE Float decode(Bits bits) {
    const Bits magnitude = (bits & 0x7fffu) << 13;
    const Bits normal = magnitude + (112u << 23);  // The exponent's bias goes from 15 to 127.
    const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(normal + (1u << 23)) - 0x1p-14f);
    const Bits finite = magnitude < (1u << 23) ? subnormal : normal;
    const Bits unsigned_bits = magnitude >= (31u << 23) ? magnitude | (255u << 23) : finite;
    return bit_cast<Float>(unsigned_bits | (bits & 0x8000u) << 16);
  }

  template <class Bits, class Float>
  static SURVEXT_INLINE Bits encode(Float x) {
    const Bits magnitude = bit_cast<Bits>(x) & 0x7fffffffu;
    const Bits normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
    // Floats just above 0.5 have the spacing of float16's subnormals, so this addition rounds the
    // magnitude to a multiple of that spacing.
    const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(magnitude) + 0.5f) - (126u << 23);
    const Bits finite = magnitude < (113u << 23) ? subnormal : normal;
    const Bits overflow = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
    return (magnitude >= (143u << 23) ? overflow : finite) | (bit_cast<Bits>(x) >> 16 & 0x8000u);
  }
};

// The type in which elements of type T are computed, as in ATen: double, or otherwise float.
template <class T>
using opmath_type = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
SURVEXT_INLINE opmath_type<T> to_opmath(T x) {
  if constexpr (std::is_floating_point_v<T>) return x;
#ifdef __CUDACC__
  else if constexpr (std::is_same_v<T, Float16>) return __half2float(__ushort_as_half(x.bits));
#endif
  else return T::template decode<float>(uint32_t{x.bits});
}

template <class T>
SURVEXT_INLINE T from_opmath(opmath_type<T> x) {
  if constexpr (std::is_floating_point_v<T>) return x;
#ifdef __CUDACC__
  else if constexpr (std::is_same_v<T, Float16>) return {__half_as_ushort(__float2half_rn(x))};
  else return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  else return {static_cast<uint16_t>(T::template encode<uint32_t>(x))};
#endif
}

}  // namespace survext::SURVEXT_TARGET
