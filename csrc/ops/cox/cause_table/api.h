// A fast path of the cause-specific Cox loss for few event times, as with whole days. CPU only.
//
// It needs only the pooled risk sets of risk_sets/api.h, and reads each row of log_hz once for all
// the causes. FastPath::kGroupTable enables it.
#pragma once

#include "ops/cox/vector/api.h"

namespace survext {

// Each function sets `is_done`. If that is false, its outputs are undefined, and the caller must
// run the columns of the vector form instead.
struct CauseTableEntryPoints {
  // Succeeds only for valid inputs. It saves its state in that of column 0.
  void (*try_forward)(const LaunchContext&, const CoxColumnsArgs&, void* pooled_causes,
                      const VectorView& loss, bool* is_done);
  void (*try_backward)(const LaunchContext&, const CoxColumnsArgs&, const VectorView& grad_output,
                       const MatrixView& grad, bool* is_done);
};

}  // namespace survext
