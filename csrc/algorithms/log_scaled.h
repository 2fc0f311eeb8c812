// Hazards and sums of hazards that cannot overflow or underflow, without a pass to find a maximum.
//
// A value is mantissa * exp(log_scale), where the scale of a hazard is a multiple of 128 near its
// logarithm. Every log hazard in [-64, 64] has the scale 0, so ordinary data are added as plain
// doubles, and only values of different scales need an exponential. A mantissa of 0 is zero in any
// scale. Infinity and NaN are kept in the mantissa, and propagate as they do in a double.
#pragma once

#include "core/math.h"

namespace survext::SURVEXT_TARGET {

struct LogScaledValue {
  double mantissa = 0, log_scale = 0;
};

SURVEXT_INLINE bool is_in_unscaled_range(double log_hz) { return fabs(log_hz) <= 64; }

// Replaces LogScaledValue, at half the size, where every log hazard is in the unscaled range. A
// template parameter named Hazard is one of these two types.
struct PlainValue {
  static constexpr double log_scale = 0;
  double mantissa = 0;

  PlainValue() = default;
  SURVEXT_INLINE PlainValue(double mantissa, double /* log_scale */ = 0) : mantissa(mantissa) {}
  SURVEXT_INLINE operator LogScaledValue() const { return {mantissa, 0}; }
};

template <class Hazard>
constexpr bool kIsLogScaled = std::is_same_v<Hazard, LogScaledValue>;

// The multiple of 128 nearest to `log_hz`, or 0 if it is not finite.
template <class Hazard = LogScaledValue>
SURVEXT_INLINE double get_log_scale(double log_hz) {
  if (!kIsLogScaled<Hazard> || SURVEXT_LIKELY(is_in_unscaled_range(log_hz))) return 0;
  return is_finite(log_hz) ? 128 * rint(log_hz / 128) : 0;
}

SURVEXT_COLD double multiply_by_exp(double mantissa, double exponent) {
  return mantissa == 0 ? 0 : mantissa * exp(exponent);
}

// Returns x / exp(log_scale).
SURVEXT_INLINE double rescale_to(LogScaledValue x, double log_scale) {
  if (SURVEXT_LIKELY(x.log_scale == log_scale)) return x.mantissa;
  return multiply_by_exp(x.mantissa, x.log_scale - log_scale);
}

// The sum has the larger scale of its nonzero operands.
SURVEXT_INLINE LogScaledValue operator+(LogScaledValue a, LogScaledValue b) {
  if (SURVEXT_LIKELY(a.log_scale == b.log_scale)) return {a.mantissa + b.mantissa, a.log_scale};
  if (a.mantissa == 0) return b;
  if (b.mantissa == 0) return a;
  const bool is_a_higher = a.log_scale > b.log_scale;
  const LogScaledValue high = is_a_higher ? a : b, low = is_a_higher ? b : a;
  return {high.mantissa + rescale_to(low, high.log_scale), high.log_scale};
}

SURVEXT_INLINE PlainValue operator+(PlainValue a, PlainValue b) { return a.mantissa + b.mantissa; }

SURVEXT_INLINE LogScaledValue select_or_zero(bool condition, LogScaledValue x) {
  return {select_or_zero(condition, x.mantissa), x.log_scale};
}

SURVEXT_INLINE PlainValue select_or_zero(bool condition, PlainValue x) {
  return select_or_zero(condition, x.mantissa);
}

}  // namespace survext::SURVEXT_TARGET
