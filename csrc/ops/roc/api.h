// The areas under many weighted ROC curves of the same rows. O(n) for each curve.
//
// Sorted scores are tied when each adjacent difference is <= `tolerance`, and a tied pair of a case
// and a control counts one half.
#pragma once

#include "core/types.h"

namespace survext {

// The survivors are the rows with a time rank >= first_survivor_rank and an entry index <=
// last_entry_index. They are controls. A row with a lower rank is a control if its exit weight is
// negative, and otherwise a case if its rank is >= first_case_rank. The scores are in column
// `column` of RocArgs::score.
struct RocCurve {
  int32_t column, first_case_rank, first_survivor_rank, last_entry_index;
};

// AUC = area / (case_weight * control_weight). `area` is NaN if a score that it needs is NaN.
struct RocSums {
  double area, case_weight, control_weight;
};

// Each array is (n,). `entry_indices` is optional.
struct RocRows {
  const double *time_ranks, *exit_weights, *survivor_weights, *entry_indices;
};

struct RocArgs {
  MatrixView score;  // (n, any number of columns)
  RocRows rows;
  const RocCurve* curves;
  const double* survivor_scales;  // (curve_count,), optional: the factor of `survivor_weights`
  int64_t curve_count;
  double tolerance;
  // Outputs.
  RocSums* sums;  // (curve_count,)
  // (curve_count, n), optional. For a case, the weight of the controls with a lower score, and for
  // a control that of the cases. Tied scores count one half.
  double* placements;
};

struct RocEntryPoints {
  void (*compute_roc_sums)(const LaunchContext&, const RocArgs&);
};

}  // namespace survext
