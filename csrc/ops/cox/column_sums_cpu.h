// The online log-sum-exp of column_sums.h on the CPU, for one SIMD vector of columns. A column's
// total is sums[lane] * exp(offsets[lane]). NaN in a row that counts makes the sum NaN.
#pragma once

#include "backends/cpu/simd_math.h"
#include "ops/cox/column_sums.h"

namespace survext::SURVEXT_TARGET {

// This many rows are added in opmath_t before their sum is added in double.
constexpr int kRowBatch = 8;

// Adds get_weight(i) * exp(get_log_hz(i)) for each i < kRowBatch. get_log_hz(i) is -inf in the
// lanes where row i does not count.
template <class opmath_t, class GetLogHz, class GetWeight>
SURVEXT_INLINE void add_to_columns(opmath_t* offsets, double* sums, GetLogHz get_log_hz,
                                   GetWeight get_weight) {
  using V = Vector<opmath_t>;
  V log_hz[kRowBatch], offset = load(offsets), max_log_hz = offset;
  SURVEXT_UNROLL
  for (int i = 0; i < kRowBatch; ++i) max_log_hz = max(max_log_hz, log_hz[i] = get_log_hz(i));
  const auto needs_rescaling = max_log_hz > offset + kOffsetHeadroom;
  if (is_any_set(needs_rescaling)) {
    const V new_offset = needs_rescaling ? max_log_hz : offset;
    const V factor = math::exp(offset - new_offset);
    for (int lane = 0; lane < kLanes<opmath_t>; ++lane) sums[lane] *= factor[lane];
    store(offsets, offset = new_offset);
  }
  V batch_sum{};
  SURVEXT_UNROLL
  for (int i = 0; i < kRowBatch; ++i) batch_sum += get_weight(i) * math::exp(log_hz[i] - offset);
  for (int lane = 0; lane < kLanes<opmath_t>; ++lane) sums[lane] += batch_sum[lane];
}

template <class opmath_t>
void clear_columns(opmath_t* offsets, double* sums, int64_t count) {
  for (int64_t i = 0; i < count; ++i) offsets[i] = kMinOffset<opmath_t>, sums[i] = 0;
}

}  // namespace survext::SURVEXT_TARGET
