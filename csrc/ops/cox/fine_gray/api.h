// The steps that make the vector form of the Cox loss the Fine-Gray loss. common.h has the formula.
//
// Forward:  classify_rows, the risk sets of `is_cause`, sum_retained_rows, and the vector form with
//           `retained_sums` as its `added_sums`.
// Backward: the vector form, and then add_retained_gradient.
#pragma once

#include "ops/cox/vector/api.h"

namespace survext {

// `outcomes.event` holds the codes: 0 for censoring, and otherwise the cause. There is no `weight`.
struct FineGrayArgs : CoxVectorArgs {
  int32_t cause;
  void* retention;  // State of the forward pass: get_retention_bytes(row_count) bytes.
  // Scratch that the steps of the forward pass share.
  uint8_t* is_cause;      // (n,)
  uint8_t* is_competing;  // (n,)
  void* retained_sums;    // (n + 1, 2) doubles
};

struct FineGrayEntryPoints {
  int64_t (*get_retention_bytes)(int64_t row_count);  // Linear in row_count.
  void (*classify_rows)(const LaunchContext&, const FineGrayArgs&);
  void (*sum_retained_rows)(const LaunchContext&, const FineGrayArgs&);
  // A 16-bit `grad` is rounded for a second time.
  void (*add_retained_gradient)(const LaunchContext&, const FineGrayArgs&,
                                const VectorView& grad_output, const VectorView& grad);
};

}  // namespace survext
