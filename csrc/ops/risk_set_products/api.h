// Products with the (event groups, rows) matrix whose element is 1 if the row is in the group's
// risk set, for fit_cox. The matrix is never formed: a product takes O(n) for each column. Every
// matrix here is float64 and contiguous.
#pragma once

#include "core/types.h"

namespace survext {

// The result of RiskSetsEntryPoints::build for valid outcomes.
struct RiskSetsRef {
  void* data;
  int64_t row_count;
  bool has_start;
};

// All outputs. Events are in order of stratum, time and row.
struct EventListArgs {
  RiskSetsRef risk_sets;
  int64_t* event_count;  // (1,)
  int32_t* event_row;    // (n,), of which event_count are written
  int32_t* event_group;  // The same.
  uint8_t* is_at_risk;   // (n,): whether the row is in any risk set
};

// Nothing is written if group_count is not that of the risk sets.
struct RiskSetProductArgs {
  RiskSetsRef risk_sets;
  int64_t group_count, column_count;
  const double* row_weight;  // (n,)
  double* row_values;        // (n, column_count)
  double* group_values;      // (group_count, column_count)
};

struct RiskSetProductsEntryPoints {
  void (*list_events)(const LaunchContext&, const EventListArgs&);
  // Sets group_values[g] to the sum of row_weight[i] * row_values[i] over the risk set of g.
  void (*sum_risk_sets)(const LaunchContext&, const RiskSetProductArgs&);
  // The same over only the events of group groups[k], for k < group_count, which may be any count.
  // An index that is out of range gives 0.
  void (*sum_events)(const LaunchContext&, const RiskSetProductArgs&, const int64_t* groups);
  // The transpose of sum_risk_sets. Adds to row_values[i] row_weight[i] times the sum of
  // group_values[g] over the groups at which row i is at risk.
  void (*add_span_sums)(const LaunchContext&, const RiskSetProductArgs&);
};

}  // namespace survext
