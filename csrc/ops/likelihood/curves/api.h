// Survival curves under the models of ops/likelihood, with no gradient. O(items * (K + times)), and
// a search for each item and time if the items do not share the times' cells.
//
// An item's curve is exp(-(the integral of its hazard from `entry` to each time)), and is 1 up to
// `entry`. A NaN in log_hz reaches only the times whose integral needs that column. No value is
// validated: invalid times or grids give arbitrary values, and no access out of bounds.
#pragma once

#include "ops/likelihood/api.h"

namespace survext {

// `grid`, `entry` and `times` have one dtype, float64 or int64.
struct CurveArgs {
  // The discrete model is the piecewise one, with the hazard log(1 + exp(log_hz)).
  HazardModel model;
  OutcomeMatrices log_hz;  // (n, K, T); floating-point.
  int64_t outcome_count;
  MatrixView grid;      // K points if flexible, and otherwise K - 1. A row stride of 0 shares them.
  VectorView entry;     // (n,). A stride of 0 shares one.
  VectorView times;     // In any order.
  bool is_relative;     // Whether `times` count from `entry`.
  const float* factor;  // Null, or a number that multiplies every result.
  // (n, times, T) and contiguous: float64 if log_hz is, and otherwise float32.
  OutcomeMatrices survival;
};

struct CurveEntryPoints {
  void (*compute_survival)(const LaunchContext&, const CurveArgs&);
};

}  // namespace survext
