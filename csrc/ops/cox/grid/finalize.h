// The grid form's `finalize` phase: the loss from the summary, in O(n), without reading log_hz.
//
// The risk set of an event group in column k has up to four kinds of rows, whose sums are added:
//   1. rows that enter before column k and exit after it: the segment's element of `interior_sums`;
//   2. rows that enter and exit in column k: intervals, as in the vector form with `start`;
//   3. rows that enter in column k and exit later: a prefix sum within the column;
//   4. rows that enter earlier, or have no `start`, and exit in column k: a suffix sum within it.
// The last three take their hazards from `boundary_log_hz`. ops/cox/group_loss.h does the rest.
#pragma once

#include "ops/cox/grid/accumulate.h"
#include "ops/cox/risk_set_sums.h"

namespace survext::SURVEXT_TARGET {

struct FinalizeGridLoss {
  struct Scratch : RiskSetSumScratch {
    int32_t* paired_positions;  // These two replace the risk sets' arrays in split_by_column.
    uint8_t* flags;

    Scratch(Arena& arena, int64_t row_count, bool has_start)
        : RiskSetSumScratch(arena, row_count, has_start),
          paired_positions(arena.allocate<int32_t>(has_start ? 2 * row_count : 0)),
          flags(arena.allocate<uint8_t>(get_endpoint_count(row_count, has_start))) {}
  };

  CoxGridArgs args;
  RiskSets risk_sets;
  CoxGridState state;
  Scratch scratch;
  VectorView loss;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const RiskSets split = split_by_column(executor);
    const double* const boundary_log_hz = args.boundary_log_hz;
    LogScaledValue* const hazards = scratch.hazards.reuse_as<LogScaledValue>(split.endpoint_count);
    gather_hazards<DynamicDtype>(
        executor, args.outcomes.weight, split, hazards, [=](int64_t position, int64_t row) {
          prefetch(boundary_log_hz + 2 * split.get_row_ahead(position));
          return boundary_log_hz[2 * row + (split.get_kind(position) != kEntry)];
        });

    const CoxState cox = state.cox;
    const auto store_with_interior = [=, interior_sums = get_interior_sums(args),
                                      group_segments = state.group_segments](
                                         int64_t group_index, LogScaledValue risk_set_sum,
                                         LogScaledValue non_event_sum) {
      const LogScaledValue interior_sum = interior_sums[group_segments[group_index]];
      store_group_sums(cox, group_index, risk_set_sum + interior_sum, non_event_sum + interior_sum);
    };
    const auto add = [=](int64_t group_index, LogScaledValue risk_set_sum,
                         LogScaledValue non_event_sum) {
      const GroupSums stored = load_group_sums(cox, group_index);
      const double log_scale = cox.log_scales[group_index];
      store_group_sums(cox, group_index,
                       risk_set_sum + LogScaledValue{stored.risk_set_sum, log_scale},
                       non_event_sum + LogScaledValue{stored.non_event_sum, log_scale});
    };
    const bool has_start = is_present(args.outcomes.start);
    if (has_start) {
      sum_intervals(executor, split, hazards, scratch.table_cells, store_with_interior);
      sum_entries(executor, split, hazards, add);
    }
    sum_suffixes(
        executor, split, hazards,
        [=](int64_t group_index, LogScaledValue risk_set_sum, LogScaledValue non_event_sum) {
          if (has_start) add(group_index, risk_set_sum, non_event_sum);
          else store_with_interior(group_index, risk_set_sum, non_event_sum);
        });
    const CoxOutputs outputs{cox, loss, select_untied_path(executor, risk_sets),
                             state.header->status};
    compute_loss_from_group_sums(executor, args, risk_sets, outputs, scratch,
                                 VectorView{args.boundary_log_hz + 1, 2, Dtype::float64});
  }

  // Returns the risk sets with each column of each stratum flagged as a separate stratum. A row's
  // endpoints remain paired only if they are in the same column.
  template <class Executor>
  SURVEXT_INLINE RiskSets split_by_column(Executor& executor) const {
    const RiskSets original = risk_sets;
    RiskSets split = risk_sets;
    split.flags = scratch.flags;
    split.paired_positions = scratch.paired_positions;
    const BoundaryColumns* const boundary_columns = state.get_boundary_columns();
    const int32_t column_of_zero =
        state.header->column_of_zero;  // Masked endpoints sort at time 0.
    const bool has_start = is_present(args.outcomes.start);
    int32_t* const columns = scratch.hazards.reuse_as<int32_t>(original.endpoint_count);
    executor.parallel_for(original.endpoint_count, [=](int64_t position) {
      prefetch(boundary_columns + original.get_row_ahead(position));
      const uint32_t kind = original.get_kind(position);
      const BoundaryColumns boundary = boundary_columns[original.get_row(position)];
      columns[position] = kind == kMasked  ? column_of_zero
                          : kind == kEntry ? boundary.first
                                           : boundary.last;
      if (!has_start) return;
      split.paired_positions[position] =
          boundary.first == boundary.last ? original.paired_positions[position] : position;
    });
    executor.parallel_for(original.endpoint_count, [=](int64_t position) {
      const bool is_new_column = position > 0 && columns[position] != columns[position - 1];
      split.flags[position] = original.flags[position] | is_new_column * kNewStratum;
    });
    return split;
  }

  // Calls `add` with each group's sum of kind 3, and then zeroes all hazards but those of kind 4.
  template <class Executor, class Add>
  static SURVEXT_INLINE void sum_entries(Executor& executor, const RiskSets& split,
                                         LogScaledValue* hazards, Add add) {
    const auto is_unpaired = [=](int64_t position) {
      return split.paired_positions[position] == position;
    };
    segmented_exclusive_scan<LogScaledValue>(
        executor, split.endpoint_count,
        [=](int64_t position) {
          const bool is_entry = split.get_kind(position) == kEntry;
          return Segmented<LogScaledValue>{
              select_or_zero(is_entry & is_unpaired(position), hazards[position]),
              split.is_stratum_boundary(position)};
        },
        [=](int64_t position, LogScaledValue entered_sum, LogScaledValue) {
          const bool is_exit = split.get_kind(position) != kEntry;
          hazards[position] = select_or_zero(is_exit & is_unpaired(position), hazards[position]);
          prefetch(split.spans + split.get_row_ahead(position));
          if (!split.is_group_start(position)) return;
          add(split.spans[split.get_row(position)].exit_slot >> 1, entered_sum, entered_sum);
        });
  }
};

}  // namespace survext::SURVEXT_TARGET
