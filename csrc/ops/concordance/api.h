// Weighted counts of each row's concordant, tied and comparable pairs, in O(n log n).
//
// An event is comparable with each row of its risk set that is not an event at the same time: its
// partners. A pair is concordant if the event's score is higher by more than `tolerance`, and tied
// if the scores differ by at most `tolerance`.
#pragma once

#include "core/types.h"

namespace survext {

struct PairSums {
  double concordant, tied, comparable;
};

struct ConcordanceArgs {
  int64_t row_count;
  bool has_start, has_strata;
  void* risk_sets;   // Built by risk_sets/api.h.
  VectorView score;  // (n,). All sums are NaN if the score of a row in a risk set is NaN.
  double tolerance;
  // If true, sorted scores are tied when each adjacent difference is <= tolerance.
  bool transitive_ties;
  VectorView event_weight, partner_weight;  // (n,), optional
  // Outputs of shape (n,), indexed by row.
  PairSums* event_sums;    // Sums of `partner_weight`, for the row as the event of a pair.
  PairSums* partner_sums;  // Optional. Sums of `event_weight`, for the row as the partner.
};

// The same for each column of (n, T) scores, summed over the rows. Ties are not transitive.
struct ConcordanceColumnsArgs {
  bool has_start, has_strata;
  BlockArray risk_sets;  // One for each column.
  MatrixView score;
  double tolerance;
  MatrixView event_weight, partner_weight;  // (n, T), optional
  PairSums* totals;                         // Output, (T,): sums of event_weight * partner_weight.
};

struct ConcordanceEntryPoints {
  void (*compute_pair_sums)(const LaunchContext&, const ConcordanceArgs&);
  void (*compute_pair_totals)(const LaunchContext&, const ConcordanceColumnsArgs&);
};

}  // namespace survext
