// Sums weight * hazard over the risk set of each event group, in O(n) and by additions alone. The
// vector and grid forms share this.
//
// The hazards are first gathered in the order of the sorted endpoints. Without `start`, a risk set
// is then a suffix of its stratum. With `start`, it is the rows whose (entry, exit) intervals
// contain the group. Each group gets two sums, with and without its own events, from which Efron's
// denominators follow without a subtraction. A masked row has the hazard 0.
#pragma once

#include "algorithms/interval_sums.h"
#include "ops/cox/group_loss.h"

namespace survext::SURVEXT_TARGET {

// S and S - E of group_loss.h, divided by exp(log_scale) of the group.
struct GroupSums {
  double risk_set_sum, non_event_sum;

  // S - efron_fraction * E
  SURVEXT_INLINE double get_denominator(double efron_fraction) const {
    return (1 - efron_fraction) * risk_set_sum + efron_fraction * non_event_sum;
  }
};

// Until compute_cox_loss overwrites them, `mean_inverses` stores each group's risk_set_sum, and
// `mean_efron_inverses` its non_event_sum.
SURVEXT_INLINE GroupSums load_group_sums(const CoxState& state, int64_t group_index) {
  return {state.mean_inverses[group_index], state.mean_efron_inverses[group_index]};
}

SURVEXT_INLINE void store_group_sums(const CoxState& state, int64_t group_index,
                                     LogScaledValue risk_set_sum, LogScaledValue non_event_sum) {
  state.log_scales[group_index] = risk_set_sum.log_scale;
  state.mean_inverses[group_index] = risk_set_sum.mantissa;
  state.mean_efron_inverses[group_index] = rescale_to(non_event_sum, risk_set_sum.log_scale);
}

struct RiskSetSumScratch {
  Span<LogScaledValue> hazards;  // One for each endpoint.
  Span<LogScaledValue> table_cells;

  SURVEXT_HOST_DEVICE RiskSetSumScratch(Arena& arena, int64_t row_count, bool has_start)
      : hazards(arena.allocate<LogScaledValue>(get_endpoint_count(row_count, has_start))),
        table_cells(arena.allocate<LogScaledValue>(
            get_block_table_cell_count(has_start ? 2 * row_count : 0))) {}
};

// Sets hazards[position] = weight * exp(get_log_hz(position, row)), for the row at each position.
template <class DtypeTag, class Executor, class Hazard, class GetLogHz>
SURVEXT_INLINE void gather_hazards(Executor& executor, const VectorView& weights,
                                   const RiskSets& risk_sets, Hazard* hazards,
                                   GetLogHz get_log_hz) {
  executor.parallel_for_exp(
      risk_sets.endpoint_count,
      [=](int64_t position) {
        if (has_weights<DtypeTag>(weights)) prefetch(weights, risk_sets.get_row_ahead(position));
        const double log_hz = risk_sets.get_kind(position) == kMasked
                                  ? -kInfinity
                                  : get_log_hz(position, risk_sets.get_row(position));
        const double log_scale = get_log_scale<Hazard>(log_hz);
        if constexpr (kIsLogScaled<Hazard>) hazards[position].log_scale = log_scale;
        return log_hz - log_scale;
      },
      [=](int64_t position, double mantissa) {
        const bool is_weighted =
            has_weights<DtypeTag>(weights) && risk_sets.get_kind(position) != kMasked;
        hazards[position].mantissa =
            mantissa * (is_weighted ? read(weights, risk_sets.get_row(position)) : 1);
      });
}

// The next two functions call `store(group_index, risk_set_sum, non_event_sum)` for each group.

// For rows without `start`. Replaces `hazards` by their suffix sums within each stratum.
template <class Executor, class Hazard, class Store>
SURVEXT_INLINE void sum_suffixes(Executor& executor, const RiskSets& risk_sets, Hazard* hazards,
                                 Store store) {
  const int64_t last = risk_sets.endpoint_count - 1;
  segmented_exclusive_scan<Hazard>(
      executor, risk_sets.endpoint_count,
      [=](int64_t i) {
        return Segmented<Hazard>{hazards[last - i], risk_sets.is_stratum_boundary(last - i + 1)};
      },
      [=](int64_t i, Hazard later_sum, Hazard hazard) { hazards[last - i] = later_sum + hazard; });
  executor.parallel_for(risk_sets.header->group_count, [=](int64_t group_index) {
    const int64_t begin = risk_sets.groups[group_index].position;
    const int64_t end = begin + risk_sets.get_group_size(group_index);
    store(group_index, hazards[begin],
          risk_sets.is_stratum_boundary(end) ? Hazard{} : hazards[end]);
  });
}

// For rows with `start`. An endpoint paired with itself is ignored.
template <class Executor, class Hazard, class Store>
SURVEXT_INLINE void sum_intervals(Executor& executor, const RiskSets& risk_sets,
                                  const Hazard* hazards, Span<LogScaledValue> table_cells,
                                  Store store) {
  const IntervalStabbingSums<Hazard> intervals(executor, risk_sets.endpoint_count,
                                               risk_sets.paired_positions, hazards, table_cells);
  executor.parallel_for(risk_sets.header->group_count, kBlockSize, [=](int64_t group_index) {
    const int32_t first = risk_sets.groups[group_index].position;
    const int32_t last = first + risk_sets.get_group_size(group_index) - 1;
    const Hazard non_event_sum = intervals.sum_after(last);
    const Hazard sum_after_first = first == last ? non_event_sum : intervals.sum_after(first);
    const Hazard first_hazard =
        select_or_zero(risk_sets.paired_positions[first] != first, hazards[first]);
    store(group_index, sum_after_first + first_hazard, non_event_sum);
  });
}

// compute_cox_loss, after store_group_sums was called for every group. Overwrites the hazards.
template <class DtypeTag = DynamicDtype, class Hazard = LogScaledValue, class Executor>
SURVEXT_INLINE void compute_loss_from_group_sums(Executor& executor, const CoxArgs& args,
                                                 const RiskSets& risk_sets,
                                                 const CoxOutputs& outputs,
                                                 const RiskSetSumScratch& scratch,
                                                 VectorView event_log_hz) {
  compute_cox_loss<DtypeTag, Hazard>(
      executor, args, risk_sets, outputs,
      scratch.hazards.reuse_as<EventDenominator>(risk_sets.header->event_count),
      [=, state = outputs.state](int64_t event_index, double efron_fraction) {
        const GroupSums sums = load_group_sums(state, risk_sets.events[event_index].group_index);
        return Denominator{sums.get_denominator(efron_fraction), 0};
      },
      event_log_hz);
}

}  // namespace survext::SURVEXT_TARGET
