// Reduces a loss's terms, one for each row, to its value, and maps grad_output back to the terms.
//
// The value is sum(terms) / divisor, or sum(terms) under Reduction::sum or if the divisor is 0.
// Under Reduction::none, `loss` and `grad_output` have shape (n,); otherwise they have one element.
// One invalid label or one NaN term makes every element of the loss and of the gradient NaN.
#pragma once

#include "core/views.h"

namespace survext::SURVEXT_TARGET {

// What a loss accumulates over its rows.
struct LossSums {
  double terms = 0, weight = 0;
  int64_t status = 0;
};

SURVEXT_INLINE LossSums operator+(const LossSums& a, const LossSums& b) {
  return {a.terms + b.terms, a.weight + b.weight, a.status | b.status};
}

// The first member of every forward pass's state.
struct LossHeader {
  int64_t status;
  double term_factor;  // d loss / d term
  int64_t fast_paths;  // The FastPath bits that the forward pass used.
};

// Completes a status: kInvalid accompanies every violated rule.
SURVEXT_INLINE int64_t finalize_status(int64_t violations) {
  return violations != 0 ? violations | kInvalid : 0;
}

// Writes `header` and the reduced loss. Under Reduction::none, `loss` already holds the terms.
template <class Executor>
SURVEXT_INLINE void finalize_loss(Executor& executor, LossSums sums, double divisor,
                                  Reduction reduction, int64_t row_count, const VectorView& loss,
                                  LossHeader* header, uint32_t fast_paths = 0) {
  const bool has_nan_term = sums.status == 0 && sums.terms != sums.terms;
  const int64_t status = finalize_status(sums.status | has_nan_term * kNanTerm);
  const bool is_invalid = status & kInvalid;
  const bool divides = reduction != Reduction::none && reduction != Reduction::sum && divisor > 0;
  const double term_factor = is_invalid ? kNaN : divides ? 1 / divisor : 1;
  if (is_invalid && reduction == Reduction::none) {
    executor.parallel_for(row_count, [=](int64_t row) { write(loss, row, kNaN); });
  }
  executor.parallel_for(1, [=, flags = executor.get_violation_flags()](int64_t) {
    *header = {status, term_factor, fast_paths};
    if (reduction != Reduction::none) write(loss, 0, sums.terms * term_factor);
    int64_t unreported = flags ? status & ~(kInvalid | kNanTerm) : 0;
    for (int bit = 0; unreported != 0; ++bit, unreported >>= 1) {
      if (unreported & 1) flags[bit] = 1;
    }
  });
}

// Called with a row, returns the gradient of the final objective in that row's term.
class TermGradient {
 public:
  SURVEXT_INLINE TermGradient(const VectorView& grad_output, Reduction reduction,
                              const LossHeader* header)
      : grad_output_(grad_output),
        is_per_row_(reduction == Reduction::none),
        factor_(header->term_factor * (is_per_row_ ? 1 : read(grad_output, 0))) {}

  SURVEXT_INLINE double operator()(int64_t row) const {
    return is_per_row_ ? factor_ * read(grad_output_, row) : factor_;
  }

 private:
  VectorView grad_output_;
  bool is_per_row_;
  double factor_;
};

// The gradient of an element of log_hz on which the loss does not depend.
SURVEXT_INLINE double get_unused_gradient(const LossHeader* header) {
  return header->status & kInvalid ? kNaN : 0;
}

}  // namespace survext::SURVEXT_TARGET
