// Scalar arithmetic for host and device code. min, max, exp and log also accept SIMD vectors.
#pragma once

#include <cmath>

#include "core/platform.h"

namespace survext::SURVEXT_TARGET {

constexpr double kInfinity = __builtin_huge_val();
constexpr double kNaN = __builtin_nan("");

// min and max return `a` when either argument is NaN.
template <class T>
SURVEXT_HOST_DEVICE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SURVEXT_HOST_DEVICE T max(T a, T b) {
  return b > a ? b : a;
}

SURVEXT_HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The half-open range [begin, end).
struct Range {
  int64_t begin, end;
};

// Splits [0, count) into `partition_count` consecutive ranges of nearly equal length.
SURVEXT_HOST_DEVICE Range get_partition_range(int64_t count, int64_t partition,
                                              int64_t partition_count) {
  return {count * partition / partition_count, count * (partition + 1) / partition_count};
}

// As C++20's std::bit_width: the number of bits that x needs, which is 0 for x = 0.
SURVEXT_HOST_DEVICE int bit_width(uint64_t x) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(x));
#else
  return x == 0 ? 0 : 64 - __builtin_clzll(x);
#endif
}

SURVEXT_INLINE bool is_finite(double x) { return fabs(x) < kInfinity; }

// `condition ? x : 0` without a branch, for conditions that a CPU cannot predict, such as whether a
// row is an event. Unlike a multiplication, it also discards NaN.
SURVEXT_INLINE double select_or_zero(bool condition, double x) {
  return bit_cast<double>(bit_cast<uint64_t>(x) & (uint64_t{0} - condition));
}

// Defined in backends/cpu/simd_math.h.
template <class SimdVector>
struct SimdMath;

namespace math {

SURVEXT_INLINE float exp(float x) { return ::expf(x); }
SURVEXT_INLINE double exp(double x) { return ::exp(x); }
SURVEXT_INLINE float log(float x) { return ::logf(x); }
SURVEXT_INLINE double log(double x) { return ::log(x); }

template <class SimdVector>
SURVEXT_INLINE SimdVector exp(SimdVector x) {
  return SimdMath<SimdVector>::exp(x);
}

template <class SimdVector>
SURVEXT_INLINE SimdVector log(SimdVector x) {
  return SimdMath<SimdVector>::log(x);
}

}  // namespace math
}  // namespace survext::SURVEXT_TARGET
