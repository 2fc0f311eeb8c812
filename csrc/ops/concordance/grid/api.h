// The pair counts for (n, K) scores, in which an event and its partners are compared in one column.
//
// A cell is the events of one stratum that read one column. A cell is interior to a row if the row
// is a partner of all its events. This operator counts the pairs of the interior cells. A row has
// at most two other cells with pairs, which survext/metrics/_functional/grid_pairs.py passes to
// the operator of ../api.h.
#pragma once

#include "ops/concordance/api.h"

namespace survext {

struct RiskSpansArgs {
  int64_t row_count;
  bool has_start;
  void* risk_sets;  // Built by risk_sets/api.h.
  int64_t* slots;   // Output, (2, n): each row's entry_slot and exit_slot (see risk_sets.h).
};

struct InteriorPairsArgs {
  MatrixView score;      // (n, K). A NaN in an interior cell makes that row's partner sums NaN.
  VectorView score_row;  // (n,), optional: the row of `score` that each row reads.
  double tolerance;
  // (n,). Row i has the interior cells from first_cell[i] until end_cell[i].
  const int64_t *first_cell, *end_cell;
  VectorView partner_weight;  // (n,), optional; finite and not negative

  int64_t cell_count, event_count;
  const int64_t* cell_column;  // (cells,)
  const int64_t* event_cell;   // (events,), in any order. Every cell has an event.
  VectorView event_score;      // (events,). The sums are unspecified if one is NaN.
  VectorView event_weight;     // (events,), optional

  // Outputs.
  PairSums* partner_sums;  // (n,): sums of `event_weight`.
  PairSums* event_sums;    // (events,), optional: sums of `partner_weight`.
};

struct ConcordanceGridEntryPoints {
  void (*copy_risk_spans)(const LaunchContext&, const RiskSpansArgs&);
  void (*compute_interior_pair_sums)(const LaunchContext&, const InteriorPairsArgs&);
};

}  // namespace survext
