// The negative log likelihood of a hazard that K columns describe, for T outcomes. O(nKT).
// common.h has the structure that the models share, and models.h has their formulas.
//
// An item is one outcome of one row, and has the index row * T + outcome. Under Reduction::none,
// `loss` has one element for each item, and `grad_output` is (n, T). Otherwise `loss` has one
// element, and `grad_output` has strides of 0. Reduction::mean divides each outcome's sum by the
// sum of its weights, and averages the outcomes; competing causes are added instead. `grad` has the
// shape and dtype of log_hz, is dense, and is written completely.
#pragma once

#include "core/types.h"

namespace survext {

enum class HazardModel : int32_t {
  flexible,   // `grid` holds the K times between which the hazard is linear.
  piecewise,  // `grid` holds the K - 1 cuts between which the hazard is constant.
  discrete,   // No grid. log_hz holds logits, and `time` and `start` hold column indices.
};

// An (n, K, T) array, as the (n, K) matrix of outcome 0 and the distance to the next outcome's.
struct OutcomeMatrices {
  MatrixView matrix;
  int64_t outcome_stride;
};

struct LikelihoodArgs {
  HazardModel model;
  OutcomeMatrices log_hz;   // Floating-point.
  MatrixView grid;          // n rows; float32, float64 or int64. A row stride of 0 shares one grid.
  OutcomeColumns outcomes;  // `strata` is ignored.
  MatrixView time_upper;    // Optional, and shaped as the labels of `outcomes` are.
  void* state;  // Written by the forward pass, for the backward pass. Begins with a Status.
  Reduction reduction;
};

// What determines the size of the state, which is linear in both counts.
struct LikelihoodShape {
  int64_t item_count, outcome_count;
  HazardModel model;
  Dtype log_hz_dtype;
  bool has_start;
};

struct LikelihoodEntryPoints {
  int64_t (*get_state_bytes)(const LikelihoodShape&);
  void (*forward)(const LaunchContext&, const LikelihoodArgs&, const VectorView& loss);
  void (*backward)(const LaunchContext&, const LikelihoodArgs&, const MatrixView& grad_output,
                   const OutcomeMatrices& grad);
};

}  // namespace survext
