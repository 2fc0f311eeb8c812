// The negative log likelihood of the Weibull and exponential models. O(n). terms.h has the formula.
//
// Reduction::mean divides by the sum of the weights. `grad` has the shape and dtype of log_params,
// and is written completely.
#pragma once

#include "core/types.h"

namespace survext {

struct WeibullArgs {
  MatrixView log_params;  // (n, 1) for the exponential model, or (n, 2); floating-point
  Outcomes outcomes;      // `strata` is ignored.
  VectorView time_upper;  // Optional; see algorithms/interval_censoring.h.
  void* state;  // Written by the forward pass, for the backward pass. Begins with a Status.
  Reduction reduction;
};

struct WeibullEntryPoints {
  int64_t (*get_state_bytes)(int64_t row_count, Dtype log_params_dtype);  // Linear in row_count.
  void (*forward)(const LaunchContext&, const WeibullArgs&, const VectorView& loss);
  void (*backward)(const LaunchContext&, const WeibullArgs&, const VectorView& grad_output,
                   const MatrixView& grad);
};

}  // namespace survext
