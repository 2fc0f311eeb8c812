// Numbers the R distinct (stratum, time) pairs from 0 in ascending order, for curves and metrics.
// An invalid row is ranked as if its time were 0.
#pragma once

#include "core/types.h"

namespace survext {

struct TimeRanksArgs {
  Outcomes outcomes;  // Without `start` and `weight`.
  // Outputs.
  int64_t* header;     // (2,): the Status, and R
  int32_t* rank;       // (n,), indexed by row; may be null
  int32_t* first_row;  // (n,), of which R are written: each rank's first event, or else first row
  // (2, n + 1), may be null; only without strata. Element [0][r] counts the rows with a rank >= r,
  // and [1][r] is that count without the events of rank r. Columns 0 to R are written.
  double* at_risk_counts;
};

struct TimeRanksEntryPoints {
  void (*compute_ranks)(const LaunchContext&, const TimeRanksArgs&);
};

}  // namespace survext
