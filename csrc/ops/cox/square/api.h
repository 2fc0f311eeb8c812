// The Cox loss in square form: log_hz[j, i] is the log hazard of row j at the time of row i.
// O(n^2). ops/cox/api.h describes `loss`, `grad_output` and `grad`.
#pragma once

#include "ops/cox/api.h"

namespace survext {

struct CoxSquareArgs : CoxArgs {
  MatrixView log_hz;  // (n, n), floating-point, with n <= 2^22
};

struct CoxSquareEntryPoints {
  int64_t (*get_state_bytes)(int64_t row_count);  // Linear in row_count.
  void (*forward)(const LaunchContext&, const CoxSquareArgs&, const VectorView& loss);
  void (*backward)(const LaunchContext&, const CoxSquareArgs&, const VectorView& grad_output,
                   const MatrixView& grad);
};

}  // namespace survext
