// The arguments that the three forms of the Cox loss share. The forms differ only in where a row's
// log hazard at a given event time is found: see vector/api.h, square/api.h and grid/api.h.
//
// An event's term is weight * (mean log denominator of its event group - its own log hazard), and
// other rows have the term 0; group_loss.h has the formula. Reduction::mean divides by the number
// of event groups. `loss` and `grad_output` have shape (n,) under Reduction::none and one element
// otherwise. `grad` has the shape and dtype of log_hz, is dense, and is written completely.
#pragma once

#include "core/types.h"

namespace survext {

struct CoxArgs {
  Outcomes outcomes;
  void* risk_sets;  // Built by risk_sets/api.h from the same outcomes.
  void* state;      // Written by the forward pass, for the backward pass. Begins with a Status.
  bool efron;       // Efron's method for tied events if true, and otherwise Breslow's.
  Reduction reduction;
};

}  // namespace survext
