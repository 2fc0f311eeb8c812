// exp and log on SIMD vectors, to within 3 ulp, for all arguments including infinities and NaN.
// exp gives 0 where the result would be under 3 times the smallest normal number.
#pragma once

#include "backends/cpu/simd.h"

namespace survext::SURVEXT_TARGET {

template <class opmath_t>
struct FloatFormat;

// ln 2 is split so that its high part times an exponent is exact.
template <>
struct FloatFormat<float> {
  using Bits = uint32_t;
  static constexpr int kFractionBits = 23, kBias = 127, kExpDegree = 6, kLogTerms = 5;
  static constexpr float kExpLow = -86.5f, kExpHigh = 89;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
};

template <>
struct FloatFormat<double> {
  using Bits = uint64_t;
  static constexpr int kFractionBits = 52, kBias = 1023, kExpDegree = 12, kLogTerms = 10;
  static constexpr double kExpLow = -707.5, kExpHigh = 710;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
};

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

// The steps of exp. With x = n ln 2 + r, the result is 2 exp(r) * 2^(n - 1), since 2^n itself may
// overflow. `Value` is a vector, or a VectorBatch.
template <class opmath_t>
struct SimdExp {
  using Format = FloatFormat<opmath_t>;
  using V = Vector<opmath_t>;

  // Adding this rounds to an integer, and leaves the biased n - 1 in the lowest bits.
  static constexpr opmath_t kRoundingConstant =
      opmath_t{1.5} * (uint64_t{1} << Format::kFractionBits) + (Format::kBias - 1);

  static SURVEXT_INLINE V clamp(V x) { return min(x, hide_constant(splat(Format::kExpHigh))); }

  // Returns n + kRoundingConstant.
  template <class Value>
  static SURVEXT_INLINE Value round_exponent(const Value& x) {
    return x * opmath_t{1.4426950408889634} + kRoundingConstant;
  }

  // Returns r.
  template <class Value>
  static SURVEXT_INLINE Value reduce_argument(const Value& x, const Value& rounded) {
    const Value n = rounded - kRoundingConstant;
    return x - n * Format::kLn2High - n * Format::kLn2Low;
  }

  // Horner's rule for the Taylor series of 2 exp(r): the terms from kDegree on, over r^kDegree.
  template <int kDegree = 0, class Value>
  static SURVEXT_INLINE Value evaluate_series(const Value& r) {
    constexpr opmath_t coefficient = 2 / factorial(kDegree);
    if constexpr (kDegree == Format::kExpDegree) return coefficient - Value{};
    else return evaluate_series<kDegree + 1>(r) * r + coefficient;
  }

  static SURVEXT_INLINE V scale(V series, V rounded, V x) {
    using Bits = Vector<typename Format::Bits>;
    const V power = bit_cast<V>(bit_cast<Bits>(rounded) << Format::kFractionBits);
    return x < Format::kExpLow ? V{} : series * power;
  }
};

template <class opmath_t>
SURVEXT_INLINE Vector<opmath_t> simd_exp(Vector<opmath_t> x) {
  using Exp = SimdExp<opmath_t>;
  x = Exp::clamp(x);
  const Vector<opmath_t> rounded = Exp::round_exponent(x);
  return Exp::scale(Exp::evaluate_series(Exp::reduce_argument(x, rounded)), rounded, x);
}

// x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)). x is not
// negative.
template <class opmath_t>
SURVEXT_INLINE Vector<opmath_t> simd_log(Vector<opmath_t> x) {
  using Format = FloatFormat<opmath_t>;
  using ScalarBits = typename Format::Bits;
  using Bits = Vector<ScalarBits>;
  constexpr ScalarBits fraction_mask = (ScalarBits{1} << Format::kFractionBits) - 1;
  constexpr opmath_t integer_scale = uint64_t{1} << Format::kFractionBits, infinity = kInfinity;
  const ScalarBits sqrt_half = bit_cast<ScalarBits>(opmath_t{0.7071067811865476});

  const auto is_subnormal = x < bit_cast<opmath_t>(fraction_mask + 1);
  const Bits bits = bit_cast<Bits>(is_subnormal ? x * integer_scale : x) +
                    (bit_cast<ScalarBits>(opmath_t{1}) - sqrt_half);
  const auto biased = bit_cast<Vector<opmath_t>>(bits >> Format::kFractionBits |
                                                 bit_cast<ScalarBits>(integer_scale)) -
                      integer_scale;
  const auto n = biased - (is_subnormal ? splat<opmath_t>(Format::kBias + Format::kFractionBits)
                                        : splat<opmath_t>(Format::kBias));
  const auto m = bit_cast<Vector<opmath_t>>((bits & fraction_mask) + sqrt_half);
  const auto s = (m - 1) / (m + 1);
  Vector<opmath_t> series = splat(opmath_t{2} / (2 * Format::kLogTerms - 1));
  SURVEXT_UNROLL
  for (int j = Format::kLogTerms - 2; j >= 0; --j)
    series = series * (s * s) + opmath_t{2} / (2 * j + 1);
  const auto result = n * Format::kLn2High + (s * series + n * Format::kLn2Low);
  return x == 0 ? splat(-infinity) : x < infinity ? result : x;
}

template <class SimdVector>
struct SimdMath {
  using Element = std::decay_t<decltype(SimdVector{}[0])>;
  static SURVEXT_INLINE SimdVector exp(SimdVector x) { return simd_exp<Element>(x); }
  static SURVEXT_INLINE SimdVector log(SimdVector x) { return simd_log<Element>(x); }
};

}  // namespace survext::SURVEXT_TARGET
