// The Cox loss in vector form: each row has one log hazard for all of its time at risk. O(n), given
// the risk sets. ops/cox/api.h describes `loss`, `grad_output` and `grad`.
#pragma once

#include "ops/cox/api.h"

namespace survext {

struct CoxVectorArgs : CoxArgs {
  VectorView log_hz;  // (n,), floating-point
  // Optional, for the forward pass: a LogScaledValue for each event group, which is added to the
  // hazards of its risk set. The backward pass treats it as a constant.
  const void* added_sums = nullptr;
};

// How the reduced losses of several columns become one `loss`.
enum class Combination : int32_t {
  separate,  // `loss` and `grad_output` have one row and a column for each.
  average,   // Their sum under Reduction::sum, and otherwise their mean.
  pooled,    // The sum of all terms, divided by the sum of the columns' divisors.
};

// The vector form for each column. Under Reduction::none, `loss` and `grad_output` have the shape
// of log_hz. Otherwise they have one row, and unless `separate`, one column of stride 0. An invalid
// value makes its own column's loss and gradient NaN.
struct CoxColumnsArgs {
  OutcomeColumns outcomes;
  MatrixView log_hz;
  BlockArray risk_sets, states;  // One of each for each column, as in CoxArgs.
  bool efron;
  Reduction reduction;
  Combination combination;
};

struct CoxVectorEntryPoints {
  int64_t (*get_state_bytes)(int64_t row_count);  // Linear in row_count.
  void (*forward)(const LaunchContext&, const CoxVectorArgs&, const VectorView& loss);
  void (*backward)(const LaunchContext&, const CoxVectorArgs&, const VectorView& grad_output,
                   const VectorView& grad);
  // `status` receives the union of the columns' Status bits.
  void (*forward_columns)(const LaunchContext&, const CoxColumnsArgs&, const MatrixView& loss,
                          int64_t* status);
  void (*backward_columns)(const LaunchContext&, const CoxColumnsArgs&,
                           const MatrixView& grad_output, const MatrixView& grad);
};

// CPU only, for Combination::average and a scalar loss. `args.states` is unused, and the forward
// pass builds the risk sets itself if `args.risk_sets` is null. It saves only `saved_gradient`: the
// loss's gradient in log_hz, with contiguous columns and the dtype of the loss.
struct CoxFusedColumnsEntryPoints {
  void (*forward)(const LaunchContext&, const CoxColumnsArgs&, const MatrixView& saved_gradient,
                  const VectorView& loss, int64_t* status);
  void (*backward)(const LaunchContext&, const MatrixView& saved_gradient,
                   const VectorView& grad_output, const MatrixView& grad);
};

}  // namespace survext
