// The gradient of the Cox loss in a hazard that is constant over consecutive event groups. The
// vector and grid forms share this.
//
// Let G be a group's d objective / d L, and D_r and f_r its denominators and Efron fractions (see
// group_loss.h). A row's weight * hazard gets from that group
//
//   G * mean(1 / D_r)           if the row is at risk there and is not one of its events, or
//   G * mean((1 - f_r) / D_r)   if it is one of its events.
//
// The span sum adds these over the row's RiskSpan, by additions alone. Then
//
//   d objective / d log_hz = weight * (hazard * span sum - d objective / d term if it is an event).
#pragma once

#include "algorithms/interval_sums.h"
#include "ops/cox/group_loss.h"

namespace survext::SURVEXT_TARGET {

// The two contributions of a group.
template <class Hazard>
struct HazardGradient {
  CoxState state;
  GroupGradient group_gradient;

  template <class Executor>
  SURVEXT_INLINE HazardGradient(Executor& executor, const CoxArgs& args, const RiskSets& risk_sets,
                                const CoxState& saved_state, const TermGradient& term_gradient,
                                double* per_group)
      : state(saved_state.get_saved_view(args.outcomes)),
        group_gradient(executor, args, risk_sets, saved_state, term_gradient, per_group) {}

  SURVEXT_INLINE Hazard get_for_non_event(int64_t group_index) const {
    return {group_gradient(group_index) * state.mean_inverses[group_index],
            -state.get_group_log_scale<Hazard>(group_index)};
  }

  SURVEXT_INLINE Hazard get_for_event(int64_t group_index) const {
    return {group_gradient(group_index) * state.mean_efron_inverses[group_index],
            -state.get_group_log_scale<Hazard>(group_index)};
  }
};

// `mantissa` is exp(log_hz - get_log_scale<Hazard>(log_hz)). `term_gradient` is 0 unless this is
// an event's log hazard at its own time. A log hazard of -inf has the gradient 0.
template <class Hazard>
SURVEXT_INLINE double compute_log_hz_gradient(double log_hz, double mantissa, double weight,
                                              Hazard span_sum, double term_gradient) {
  if (!kIsLogScaled<Hazard>) return weight * (mantissa * span_sum.mantissa - term_gradient);
  const double product = mantissa * rescale_to(span_sum, -get_log_scale(log_hz));
  return select_or_zero(log_hz != -kInfinity,
                        weight * (select_or_zero(span_sum.mantissa != 0, product) - term_gradient));
}

struct SpanSumScratch {
  double* per_group;
  Span<LogScaledValue> partial_sums;  // Two for each event group and for the sentinel.
  Span<LogScaledValue> table_cells;

  SURVEXT_HOST_DEVICE SpanSumScratch(Arena& arena, int64_t row_count, bool has_start,
                                     Reduction reduction)
      : per_group(arena.allocate<double>(reduction == Reduction::none ? row_count : 0)),
        partial_sums(arena.allocate<LogScaledValue>(2 * (row_count + 1))),
        table_cells(arena.allocate<LogScaledValue>(
            get_block_table_cell_count(has_start ? row_count + 1 : 0))) {}
};

// Prepares the span sums in O(n), and calls `callback(sum_span, prefetch_span)`. sum_span(span)
// takes O(1), and needs a span that is not empty. prefetch_span accepts any span.
//
// Without `start` they are prefix sums that restart at the groups with is_restart(group_index). A
// span must then begin at such a group, or at group 0, and contain no other.
template <class Hazard, class Executor, class IsRestart, class Fn>
SURVEXT_INLINE void dispatch_span_sums(Executor& executor, const CoxArgs& args,
                                       const RiskSets& risk_sets, const CoxState& state,
                                       const TermGradient& term_gradient,
                                       const SpanSumScratch& scratch, IsRestart is_restart,
                                       Fn callback) {
  const HazardGradient<Hazard> gradient(executor, args, risk_sets, state, term_gradient,
                                        scratch.per_group);
  const int64_t group_count = risk_sets.header->group_count;
  // In a group of one event both contributions are equal, which saves a cache miss for each row.
  const int32_t is_untied = state.is_untied();
  if (is_present(args.outcomes.start)) {
    const RangeSums non_event_sums(
        executor, group_count,
        [=](int64_t group_index) { return gradient.get_for_non_event(group_index); },
        scratch.partial_sums.reuse_as<InBlockSums<Hazard>>(group_count + 1).data,
        scratch.table_cells);
    const auto get_end_group = [=](RiskSpan span) { return (span.exit_slot + is_untied) >> 1; };
    const auto is_tied_event = [=](RiskSpan span) { return span.is_event() & ~is_untied; };
    // Other rows read group 0, which stays in the cache, and discard the result.
    const auto get_event_group = [=](RiskSpan span) {
      return (span.exit_slot >> 1) * is_tied_event(span);
    };
    callback(
        [=](RiskSpan span) {
          const Hazard event_contribution = gradient.get_for_event(get_event_group(span));
          return non_event_sums.sum(span.entry_slot >> 1, get_end_group(span)) +
                 select_or_zero(is_tied_event(span), event_contribution);
        },
        [=](RiskSpan span) {
          non_event_sums.prefetch_sum(span.entry_slot >> 1, get_end_group(span));
          prefetch(gradient.state.mean_efron_inverses + get_event_group(span));
          gradient.group_gradient.prefetch_group(get_event_group(span));
          if (kIsLogScaled<Hazard>) prefetch(state.log_scales.data + get_event_group(span));
        });
    return;
  }
  // One sum for each exit slot. If untied, slots 2g + 1 and 2g + 2 share an element.
  Hazard* const sums = scratch.partial_sums.reuse_as<Hazard>((2 * group_count >> is_untied) + 1);
  const auto get_sum_pointer = [=](int64_t exit_slot) {
    return sums + ((exit_slot + is_untied) >> is_untied);
  };
  segmented_exclusive_scan<Hazard>(
      executor, group_count,
      [=](int64_t group_index) {
        return Segmented<Hazard>{gradient.get_for_non_event(group_index), is_restart(group_index)};
      },
      [=](int64_t group_index, Hazard prefix, Hazard value) {
        *get_sum_pointer(2 * group_index + 1) = prefix + gradient.get_for_event(group_index);
        *get_sum_pointer(2 * group_index + 2) = prefix + value;
      });
  callback([=](RiskSpan span) { return *get_sum_pointer(span.exit_slot); },
           [=](RiskSpan span) { prefetch(get_sum_pointer(span.exit_slot)); });
}

}  // namespace survext::SURVEXT_TARGET
