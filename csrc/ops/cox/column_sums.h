// The online log-sum-exp with which the square and grid forms sum a column of hazards in one pass.
// column_sums_cpu.h and column_sums.cuh implement it.
//
// The running total is sum * exp(offset), where `offset` is one of the log hazards seen so far.
#pragma once

#include "core/math.h"

namespace survext::SURVEXT_TARGET {

// The offset changes only for a log hazard that exceeds it by more than this. Rescaling at every
// new maximum would accumulate rounding errors.
constexpr float kOffsetHeadroom = 4;

// The initial offset: the lowest finite value, so that -inf - offset is -inf and not NaN.
template <class opmath_t>
constexpr opmath_t kMinOffset =
    std::is_same_v<opmath_t, float> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

}  // namespace survext::SURVEXT_TARGET
