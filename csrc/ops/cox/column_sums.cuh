// One CUDA thread's running sum of weight * exp(log_hz) over some rows of a column.
//
// The sum is held as sum * exp(offset), where `offset` follows the largest log hazard so far, so
// that no finite log hazard overflows. A log hazard of -inf adds 0, and a NaN makes the sum NaN.
#pragma once

#include "ops/cox/column_sums.h"

namespace survext::SURVEXT_TARGET {

// exp(eta - offset), in a quarter of the instructions of expf. Its relative error is comparable to
// that caused by rounding eta - offset. Results below 2^-126 are flushed to 0.
SURVEXT_INLINE float compute_relative_hazard(float eta, float offset) {
  float power = (eta - offset) * 1.44269504f;
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return power < -126 ? 0 : exp2f(power);
#endif
}

SURVEXT_INLINE double compute_relative_hazard(double eta, double offset) {
  return exp(eta - offset);
}

template <class opmath_t>
struct ColumnSum {
  opmath_t offset = kMinOffset<opmath_t>;
  double sum = 0;

  // Adds kRows rows. `log_hz(r)` must be -inf for a row that is not at risk.
  template <int kRows, class LogHz, class Weight>
  SURVEXT_INLINE void add(LogHz log_hz, Weight weight) {
    opmath_t eta[kRows], max_eta = offset, batch_sum = 0;
    SURVEXT_UNROLL
    for (int r = 0; r < kRows; ++r) max_eta = fmax(max_eta, eta[r] = log_hz(r));
    if (max_eta > offset + kOffsetHeadroom) {
      sum *= math::exp(offset - max_eta);
      offset = max_eta;
    }
    SURVEXT_UNROLL
    for (int r = 0; r < kRows; ++r)
      batch_sum += weight(r) * compute_relative_hazard(eta[r], offset);
    sum += batch_sum;
  }
};

}  // namespace survext::SURVEXT_TARGET
