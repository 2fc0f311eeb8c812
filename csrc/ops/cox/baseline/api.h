// The jumps of the cumulative baseline hazard, from the state of a forward pass in any Cox form.
#pragma once

#include "ops/cox/api.h"

namespace survext {

struct CoxBaselineEntryPoints {
  // Writes `log_jumps`, shape (n,), indexed by row: for an event, the log of the jump at its
  // stratum and time, and -inf for other rows. All are NaN if the state's status is invalid.
  void (*compute_log_jumps)(const LaunchContext&, const CoxArgs&, double* log_jumps);
};

}  // namespace survext
