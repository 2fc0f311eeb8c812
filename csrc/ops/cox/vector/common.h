// The Cox loss in vector form: log_hz has shape (n,), in the caller's row order. Everything is
// computed in double, in O(n) given the risk sets.
//
// Forward: gather weight * exp(log_hz) in time order and sum it over each event group's risk set
// (ops/cox/risk_set_sums.h), then form Efron's or Breslow's denominators and the events' terms
// (ops/cox/group_loss.h). Backward: sum the groups' inverse denominators over each row's time at
// risk, and multiply by its hazard (ops/cox/hazard_gradient.h).
//
// A row that is in no risk set is ignored, may be NaN, and has the gradient 0. Any finite log
// hazard is safe from overflow. NaN in a risk set makes the loss and the whole gradient NaN.
#pragma once

#include "ops/cox/hazard_gradient.h"
#include "ops/cox/risk_set_sums.h"
#include "ops/cox/vector/api.h"
#include "ops/cox/vector/group_table.h"

namespace survext::SURVEXT_TARGET {

// Whether every row that is in a risk set has a log hazard in the unscaled range. The other rows
// must not influence the choice of algorithm, but skipping them is slower, so that is tried second.
template <class Executor>
SURVEXT_INLINE bool allows_plain_values(Executor& executor, const CoxVectorArgs& args,
                                        const RiskSets& risk_sets) {
  const VectorView log_hz = args.log_hz;
  int32_t outlier_count = 0;
  dispatch_static_dtype(
      executor.is_enabled(kStaticDtypes) ? log_hz.dtype : Dtype::none, [&](auto tag) {
        outlier_count =
            executor.template reduce<int32_t>(args.outcomes.row_count, [=](int64_t row) {
              return !is_in_unscaled_range(read(decltype(tag)::specialize(log_hz), row));
            });
      });
  if (outlier_count == 0) return true;
  const auto* const added_sums = static_cast<const LogScaledValue*>(args.added_sums);
  const auto is_scaled = [=](int64_t index) { return added_sums[index].log_scale != 0; };
  if (added_sums && executor.template reduce<int32_t>(risk_sets.header->group_count, is_scaled)) {
    return false;
  }
  return 0 == executor.template reduce<int32_t>(args.outcomes.row_count, [=](int64_t row) {
    return !risk_sets.spans[row].is_empty() && !is_in_unscaled_range(read(log_hz, row));
  });
}

// Returns the FastPath bits for this input; 0 is the general algorithm. The forward pass saves them
// in the state's header, and the backward pass follows them.
template <class Executor>
SURVEXT_INLINE uint32_t select_algorithm(Executor& executor,
                                         [[maybe_unused]] const CoxVectorArgs& args,
                                         const RiskSets& risk_sets) {
  uint32_t fast_paths = select_untied_path(executor, risk_sets);
  if constexpr (Executor::kHasFastPaths) {
    if (executor.is_enabled(kPlainValues) && allows_plain_values(executor, args, risk_sets)) {
      fast_paths |= kPlainValues;
      if (executor.is_enabled(kStaticDtypes) && !is_present(args.outcomes.weight)) {
        fast_paths |= kStaticDtypes;
      }
      if (executor.is_enabled(kGroupTable) && has_few_groups(args, risk_sets)) {
        fast_paths |= kGroupTable;
      }
    }
  }
  return fast_paths;
}

// Calls `callback(DtypeTag{}, Hazard{})` with the types that `fast_paths` selects.
template <class Executor, class Fn>
SURVEXT_INLINE void dispatch_vector_types([[maybe_unused]] uint32_t fast_paths,
                                          [[maybe_unused]] Dtype dtype, Fn callback) {
  if constexpr (Executor::kHasFastPaths) {
    if (fast_paths & kPlainValues) {
      return dispatch_static_dtype(fast_paths & kStaticDtypes ? dtype : Dtype::none,
                                   [&](auto tag) { callback(tag, PlainValue{}); });
    }
  }
  callback(DynamicDtype{}, LogScaledValue{});
}

struct CoxVectorForward {
  CoxVectorArgs args;
  RiskSets risk_sets;
  CoxState state;
  RiskSetSumScratch scratch;
  VectorView loss;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const CoxOutputs outputs{state, loss, select_algorithm(executor, args, risk_sets)};
    dispatch_vector_types<Executor>(
        outputs.fast_paths, args.log_hz.dtype, [&](auto tag, auto zero) {
          compute_loss<decltype(tag), decltype(zero)>(executor, outputs);
        });
  }

  template <class DtypeTag, class Hazard, class Executor>
  SURVEXT_INLINE void compute_loss(Executor& executor, const CoxOutputs& outputs) const {
    if constexpr (!kIsLogScaled<Hazard>) {
      if (outputs.fast_paths & kGroupTable) {
        return compute_loss_with_group_table<DtypeTag>(executor, args, risk_sets, outputs, scratch);
      }
    }
    const VectorView log_hz = args.log_hz;
    Hazard* const hazards = scratch.hazards.reuse_as<Hazard>(risk_sets.endpoint_count);
    gather_hazards<DtypeTag>(executor, args.outcomes.weight, risk_sets, hazards,
                             [=, risk_sets = risk_sets](int64_t position, int64_t row) {
                               const VectorView view = DtypeTag::specialize(log_hz);
                               prefetch(view, risk_sets.get_row_ahead(position));
                               return read(view, row);
                             });
    sum_risk_sets(executor, hazards);
    add_to_group_sums(executor, args, risk_sets, state);
    compute_loss_from_group_sums<DtypeTag, Hazard>(executor, args, risk_sets, outputs, scratch,
                                                   log_hz);
  }

  template <class Executor, class Hazard>
  SURVEXT_INLINE void sum_risk_sets(Executor& executor, Hazard* hazards) const {
    const auto store = [state = state](int64_t group_index, Hazard risk_set_sum,
                                       Hazard non_event_sum) {
      store_group_sums(state, group_index, risk_set_sum, non_event_sum);
    };
    if (!is_present(args.outcomes.start)) return sum_suffixes(executor, risk_sets, hazards, store);
    sum_intervals(executor, risk_sets, hazards, scratch.table_cells, store);
  }
};

struct CoxVectorBackward {
  CoxVectorArgs args;
  RiskSets risk_sets;
  CoxState state;
  SpanSumScratch scratch;
  VectorView grad_output, grad;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    if (state.header->status & kInvalid) {
      executor.parallel_for(args.outcomes.row_count,
                            [grad = grad](int64_t row) { write(grad, row, kNaN); });
      return;
    }
    const TermGradient term_gradient(grad_output, args.reduction, state.header);
    const auto is_restart = [risk_sets = risk_sets,
                             has_strata = is_present(args.outcomes.strata)](int64_t group_index) {
      return has_strata && risk_sets.is_first_in_stratum(group_index);
    };
    const uint32_t fast_paths = state.header->fast_paths;
    dispatch_vector_types<Executor>(fast_paths, args.log_hz.dtype, [&](auto tag, auto zero) {
      using Hazard = decltype(zero);
      const auto write_rows = [&](auto sum_span, auto prefetch_span) {
        write_gradient<decltype(tag), Hazard>(executor, term_gradient, sum_span, prefetch_span);
      };
      if constexpr (Executor::kHasFastPaths && !kIsLogScaled<Hazard>) {
        if ((fast_paths & kGroupTable) && is_present(args.outcomes.start)) {
          return write_rows(
              build_span_sum_table(executor, args, risk_sets, state, term_gradient, scratch),
              [](RiskSpan) {});
        }
      }
      dispatch_span_sums<Hazard>(executor, args, risk_sets, state, term_gradient, scratch,
                                 is_restart, write_rows);
    });
  }

  template <class DtypeTag, class Hazard, class Executor, class SumSpan, class PrefetchSpan>
  SURVEXT_INLINE void write_gradient(Executor& executor, const TermGradient& term_gradient,
                                     SumSpan sum_span, PrefetchSpan prefetch_span) const {
    const int64_t row_count = args.outcomes.row_count;
    const auto read_log_hz = [log_hz = args.log_hz](int64_t row) {
      return read(DtypeTag::specialize(log_hz), row);
    };
    executor.parallel_for_exp(
        row_count,
        [=](int64_t row) {
          const double log_hz = read_log_hz(row);
          return log_hz - get_log_scale<Hazard>(log_hz);
        },
        [=, spans = risk_sets.spans, weights = args.outcomes.weight, grad = grad](int64_t row,
                                                                                  double mantissa) {
          prefetch_span(spans[min(row + kPrefetchDistance, row_count - 1)]);
          const RiskSpan span = spans[row];
          if (span.is_empty()) return write(DtypeTag::specialize(grad), row, 0);
          const double weight = has_weights<DtypeTag>(weights) ? read(weights, row) : 1;
          write(DtypeTag::specialize(grad), row,
                compute_log_hz_gradient(read_log_hz(row), mantissa, weight, sum_span(span),
                                        select_or_zero(span.is_event(), term_gradient(row))));
        });
  }
};

inline int64_t get_cox_vector_state_bytes(int64_t row_count) {
  return get_workspace_bytes<CoxState>(row_count);
}

template <class Device>
void run_cox_vector_forward(const LaunchContext& context, const CoxVectorArgs& args,
                            const VectorView& loss) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto state = view_layout<CoxState>(device, args.state, row_count);
  const auto scratch =
      allocate_workspace<RiskSetSumScratch>(device, row_count, is_present(args.outcomes.start));
  device.advise_huge_pages(args.state, get_cox_vector_state_bytes(row_count));
  device.run_stage(risk_sets.endpoint_count,
                   CoxVectorForward{args, risk_sets, state, scratch, loss});
}

template <class Device>
void run_cox_vector_backward(const LaunchContext& context, const CoxVectorArgs& args,
                             const VectorView& grad_output, const VectorView& grad) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto state = view_layout<CoxState>(device, args.state, row_count);
  const auto scratch = allocate_workspace<SpanSumScratch>(
      device, row_count, is_present(args.outcomes.start), args.reduction);
  device.run_stage(row_count,
                   CoxVectorBackward{args, risk_sets, state, scratch, grad_output, grad});
}

}  // namespace survext::SURVEXT_TARGET
