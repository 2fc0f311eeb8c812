// The meaning of `time_upper`. In a row with an event, it is one of:
//
//   equal to `time`      The event time is exact.
//   finite and greater   The event lies in (time, time_upper]. `start` may then equal `time`.
//   +inf                 The row is right-censored at `time`.
//
// Censored and masked rows ignore it.
#pragma once

#include "core/outcomes.h"

namespace survext::SURVEXT_TARGET {

// If log H is below this, 1 - exp(-H) rounds to H.
constexpr double kNegligibleLog = -40;

// Returns whether the row has an event at an unknown time after `time`, and updates its status.
SURVEXT_INLINE bool apply_time_upper(Outcome& outcome, ExactTime time_upper) {
  if (!outcome.event || outcome.weight == 0) return false;
  const double width = time_upper - outcome.time;
  outcome.status |= flag_if(!(width >= 0), kInvalidTimeUpper);
  outcome.status &= ~flag_if(width > 0, kEventAtStart);
  return width > 0;
}

}  // namespace survext::SURVEXT_TARGET
