// The Cox loss from its denominators, which all three forms share.
//
// An event group is the d events of one stratum at one time. Let S be the sum of weight * hazard
// over its risk set, and E the same sum over its own events. Event r = 0, ..., d - 1 has
//
//   D_r = S - f_r * E,   with the Efron fraction f_r = r / d, or f_r = 0 under Breslow's method.
//
// So each of the group's events counts in D_r with the Efron coefficient 1 - f_r. With L the mean
// of log D_r over the group, an event's term is weight * (L - its log hazard), as in R's coxph.
// Every other row has the term 0. A NaN term makes the loss invalid.
//
// Denominators are stored divided by exp(log_scale) of their group, so they cannot overflow.
#pragma once

#include "algorithms/log_scaled.h"
#include "algorithms/segmented_scan.h"
#include "core/loss_reduction.h"
#include "ops/cox/api.h"
#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

SURVEXT_INLINE double get_efron_fraction(const RiskSets& risk_sets, int64_t event_index,
                                         bool efron) {
  if (!efron) return 0;
  const int32_t group_index = risk_sets.events[event_index].group_index;
  return static_cast<double>(event_index - risk_sets.groups[group_index].first_event) /
         risk_sets.get_group_size(group_index);
}

// Returns kUntiedEvents if every event group has one event, so that no mean is needed, and else 0.
template <class Executor>
SURVEXT_INLINE uint32_t select_untied_path(Executor& executor, const RiskSets& risk_sets) {
  const bool is_enabled = !Executor::kHasFastPaths || executor.is_enabled(kUntiedEvents);
  return (is_enabled && risk_sets.header->group_count == risk_sets.header->event_count) *
         kUntiedEvents;
}

// What the forward pass saves. The arrays are indexed by event group.
struct CoxState {
  LossHeader* header;
  Span<double> log_scales;
  double* mean_inverses;        // the mean of 1 / D_r
  double* mean_efron_inverses;  // the mean of (1 - f_r) / D_r
  double* group_weights;        // the sum of the events' weights

  SURVEXT_HOST_DEVICE CoxState(Arena& arena, int64_t row_count)
      : header(arena.allocate<LossHeader>(1)),
        log_scales(arena.allocate<double>(row_count)),
        mean_inverses(arena.allocate<double>(row_count)),
        mean_efron_inverses(arena.allocate<double>(row_count)),
        group_weights(arena.allocate<double>(row_count)) {}

  SURVEXT_INLINE bool is_untied() const { return header->fast_paths & kUntiedEvents; }

  // Later passes must read the state through this view, because kUntiedEvents skips the arrays that
  // would be redundant. In the view, `group_weights` is null if all of them are 1.
  SURVEXT_INLINE CoxState get_saved_view(const Outcomes& outcomes) const {
    CoxState view = *this;
    if (is_untied()) view.mean_efron_inverses = mean_inverses;
    if (is_untied() && !is_present(outcomes.weight)) view.group_weights = nullptr;
    return view;
  }

  template <class Hazard>
  SURVEXT_INLINE double get_group_log_scale(int64_t group_index) const {
    return kIsLogScaled<Hazard> ? log_scales[group_index] : 0;
  }
};

// Whether a loop that is compiled for DtypeTag reads weights. A static tag is dispatched only when
// the outcomes have no `weight`, so that such a loop has no test for it.
template <class DtypeTag>
SURVEXT_INLINE bool has_weights(const VectorView& weight) {
  return DtypeTag::kIsDynamic && is_present(weight);
}

// Calls `store(group_index, sum)` with the sum of get_value(event_index) over each event group.
template <class T, class Executor, class GetValue, class Store>
SURVEXT_INLINE void sum_over_groups(Executor& executor, const RiskSets& risk_sets,
                                    GetValue get_value, Store store) {
  segmented_exclusive_scan<T>(
      executor, risk_sets.header->event_count,
      [=](int64_t event_index) {
        const EventGroup group = risk_sets.groups[risk_sets.events[event_index].group_index];
        return Segmented<T>{get_value(event_index), event_index == group.first_event};
      },
      [=](int64_t event_index, const T& prefix, const T& value) {
        const int32_t group_index = risk_sets.events[event_index].group_index;
        if (event_index == risk_sets.get_last_event(group_index)) {
          store(group_index, prefix + value);
        }
      });
}

// D_r = mantissa * exp(offset + log_scales[group_index]). The offset of D_0 must be 0.
struct Denominator {
  double mantissa, offset;
};

// log D_r and 1 / D_r, in the scale of the group.
struct EventDenominator {
  double log, inverse;
};

struct DenominatorSums {
  double log = 0, inverse = 0, efron_inverse = 0, weight = 0;
};

SURVEXT_INLINE DenominatorSums operator+(const DenominatorSums& a, const DenominatorSums& b) {
  return {a.log + b.log, a.inverse + b.inverse, a.efron_inverse + b.efron_inverse,
          a.weight + b.weight};
}

// Writes the state's means and weights, and each group's L to `per_event[its last event].log`.
template <class Executor, class GetDenominator, class GetWeight>
SURVEXT_INLINE void average_over_groups(Executor& executor, const RiskSets& risk_sets,
                                        const CoxState& state, bool efron,
                                        EventDenominator* per_event, GetDenominator get_denominator,
                                        GetWeight get_weight) {
  executor.parallel_for_log(
      risk_sets.header->event_count,
      [=](int64_t event_index) {
        const Denominator denominator =
            get_denominator(event_index, get_efron_fraction(risk_sets, event_index, efron));
        per_event[event_index] = {denominator.offset,
                                  rescale_to({1 / denominator.mantissa, 0}, denominator.offset)};
        return denominator.mantissa;
      },
      [=](int64_t event_index, double log_mantissa) {
        per_event[event_index].log += log_mantissa;
      });
  sum_over_groups<DenominatorSums>(
      executor, risk_sets,
      [=](int64_t event_index) {
        const EventDenominator denominator = per_event[event_index];
        const double efron_coefficient = 1 - get_efron_fraction(risk_sets, event_index, efron);
        return DenominatorSums{denominator.log, denominator.inverse,
                               efron_coefficient * denominator.inverse, get_weight(event_index)};
      },
      [=](int64_t group_index, const DenominatorSums& sums) {
        const double inverse_size = 1.0 / risk_sets.get_group_size(group_index);
        per_event[risk_sets.get_last_event(group_index)].log = sums.log * inverse_size;
        state.mean_inverses[group_index] = sums.inverse * inverse_size;
        state.mean_efron_inverses[group_index] = sums.efron_inverse * inverse_size;
        state.group_weights[group_index] = sums.weight;
      });
}

// Where a forward pass writes its results, and what it records in the state's header.
struct CoxOutputs {
  CoxState state;
  VectorView loss;
  uint32_t fast_paths;  // The FastPath bits that the pass uses.
  int64_t status = 0;   // Violations besides those in the risk sets' header.
};

template <class Executor>
SURVEXT_INLINE void finalize_cox_loss(Executor& executor, const CoxArgs& args,
                                      const RiskSets& risk_sets, const CoxOutputs& outputs,
                                      LossSums sums) {
  sums.status = outputs.status | risk_sets.header->status;
  const double divisor =
      args.reduction == Reduction::mean ? risk_sets.header->group_count : sums.weight;
  finalize_loss(executor, sums, divisor, args.reduction, args.outcomes.row_count, outputs.loss,
                outputs.state.header, outputs.fast_paths);
}

// Completes a forward pass: writes the loss and the state. The caller has written `log_scales`.
//
// get_denominator(event_index, f_r) returns that event's Denominator. It may read the state of the
// event's group, which is overwritten only afterwards. `event_log_hz` is indexed by row, and has
// each event's log hazard at its own time. `per_event` is scratch with one element for each event.
template <class DtypeTag = DynamicDtype, class Hazard = LogScaledValue, class Executor,
          class GetDenominator>
SURVEXT_INLINE void compute_cox_loss(Executor& executor, const CoxArgs& args,
                                     const RiskSets& risk_sets, const CoxOutputs& outputs,
                                     EventDenominator* per_event, GetDenominator get_denominator,
                                     VectorView event_log_hz) {
  const CoxState state = outputs.state;
  const int64_t event_count = risk_sets.header->event_count;
  const VectorView weights = args.outcomes.weight;
  const VectorView terms = args.reduction == Reduction::none ? outputs.loss : VectorView{};
  if (is_present(terms)) {
    executor.parallel_for(args.outcomes.row_count, [=](int64_t row) { write(terms, row, 0); });
  }
  const auto get_weight = [=](int64_t event_index) {
    if (!has_weights<DtypeTag>(weights)) return 1.0;
    prefetch(weights, risk_sets.get_event_row_ahead(event_index, event_count));
    return read(weights, risk_sets.events[event_index].row);
  };
  const auto record_term = [=](int64_t event_index, double mean_log_denominator) {
    const Event event = risk_sets.events[event_index];
    const VectorView log_hz = DtypeTag::specialize(event_log_hz);
    prefetch(log_hz, risk_sets.get_event_row_ahead(event_index, event_count));
    const double log_scale = state.get_group_log_scale<Hazard>(event.group_index);
    const double term = (log_scale - read(log_hz, event.row)) + mean_log_denominator;
    const double weight = get_weight(event_index);
    if (is_present(terms)) write(terms, event.row, weight * term);
    return LossSums{weight * term, weight, 0};
  };

  LossSums sums;
  if (outputs.fast_paths & kUntiedEvents) {
    sums = executor.template reduce_log<LossSums>(
        event_count,
        [=](int64_t event_index) {  // This is also the group's index.
          const double denominator = get_denominator(event_index, 0).mantissa;
          state.mean_inverses[event_index] = 1 / denominator;
          if (has_weights<DtypeTag>(weights)) {
            state.group_weights[event_index] = get_weight(event_index);
          }
          return denominator;
        },
        record_term);
  } else {
    average_over_groups(executor, risk_sets, state, args.efron, per_event, get_denominator,
                        get_weight);
    sums = executor.template reduce<LossSums>(event_count, [=](int64_t event_index) {
      const int32_t group_index = risk_sets.events[event_index].group_index;
      return record_term(event_index, per_event[risk_sets.get_last_event(group_index)].log);
    });
  }
  finalize_cox_loss(executor, args, risk_sets, outputs, sums);
}

// Called with a group index, returns d objective / d L of that group: the sum over its events of
// weight * (d objective / d term).
class GroupGradient {
 public:
  // `per_group` is scratch, which only Reduction::none needs.
  template <class Executor>
  SURVEXT_INLINE GroupGradient(Executor& executor, const CoxArgs& args, const RiskSets& risk_sets,
                               const CoxState& state, const TermGradient& term_gradient,
                               double* per_group)
      : per_group_(per_group) {
    if (args.reduction != Reduction::none) {
      per_group_ = state.get_saved_view(args.outcomes).group_weights;
      factor_ = term_gradient(0);
      return;
    }
    sum_over_groups<double>(
        executor, risk_sets,
        [=, outcomes = args.outcomes](int64_t event_index) {
          const int32_t row = risk_sets.events[event_index].row;
          return term_gradient(row) * read_weight(outcomes, row);
        },
        [=](int64_t group_index, double sum) { per_group[group_index] = sum; });
  }

  SURVEXT_INLINE double operator()(int64_t group_index) const {
    return per_group_ ? factor_ * per_group_[group_index] : factor_;
  }

  SURVEXT_INLINE void prefetch_group(int64_t group_index) const {
    if (per_group_) prefetch(per_group_ + group_index);
  }

 private:
  const double* per_group_;
  double factor_ = 1;
};

}  // namespace survext::SURVEXT_TARGET
