// The totals of many outcomes as a batch, for the pair counter of either backend.
#pragma once

#include "ops/concordance/api.h"
#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

// Stage is a layout with the shape (ConcordanceArgs, RiskSets, PairSums* totals).
template <class ColumnStage>
struct PairTotalsBatch : ConcordanceColumnsArgs {
  using Stage = ColumnStage;
  BlockArray scratch;

  SURVEXT_HOST_DEVICE ConcordanceArgs get_args(int64_t column) const {
    ConcordanceArgs args{};
    args.row_count = score.row_count;
    args.has_start = has_start;
    args.has_strata = has_strata;
    args.score = get_column(score, column);
    args.tolerance = tolerance;
    args.event_weight = get_column(event_weight, column);
    args.partner_weight = get_column(partner_weight, column);
    return args;
  }

  SURVEXT_HOST_DEVICE RiskSets get_risk_sets(int64_t column) const {
    return view_layout_at<RiskSets>(risk_sets, column, score.row_count, has_start);
  }

  SURVEXT_INLINE Stage get_stage(int64_t column, int worker) const {
    return view_layout_at<Stage>(scratch, worker, get_args(column), get_risk_sets(column),
                                 totals + column);
  }
};

template <class Device, class Stage>
void compute_pair_totals(const LaunchContext& context, const ConcordanceColumnsArgs& args) {
  const Device device(context);
  const int64_t row_count = args.score.row_count, column_count = args.score.column_count;
  PairTotalsBatch<Stage> batch{args, {}};
  for (MatrixView* matrix : {&batch.score, &batch.event_weight, &batch.partner_weight}) {
    *matrix = gather_columns(device, *matrix);
  }
  batch.scratch = allocate_layouts<Stage>(device, device.get_worker_count(row_count, column_count),
                                          batch.get_args(0), batch.get_risk_sets(0), args.totals);
  device.run_batch(row_count, column_count, batch);
}

// Returns `args` with scratch for `event_sums`.
SURVEXT_HOST_DEVICE ConcordanceArgs allocate_event_sums(Arena& arena, ConcordanceArgs args) {
  args.event_sums = arena.allocate<PairSums>(args.row_count);
  return args;
}

// Multiplies `args.event_sums` by `args.event_weight`, and stores the sum over the rows.
template <class Executor>
SURVEXT_INLINE void write_pair_totals(Executor& executor, const ConcordanceArgs& args,
                                      PairSums* totals) {
  struct Total : PairSums {
    SURVEXT_INLINE Total operator+(const Total& other) const {
      return {{concordant + other.concordant, tied + other.tied, comparable + other.comparable}};
    }
  };
  const Total total = executor.template reduce<Total>(args.row_count, [&](int64_t row) {
    const double weight = is_present(args.event_weight) ? read(args.event_weight, row) : 1;
    const PairSums& sums = args.event_sums[row];
    return Total{{weight * sums.concordant, weight * sums.tied, weight * sums.comparable}};
  });
  executor.parallel_for(1, [=](int64_t) { *totals = total; });
}

}  // namespace survext::SURVEXT_TARGET
