// The Cox loss in square form: log_hz has shape (n, n), in the caller's row order, and the event of
// row i takes its risk set's log hazards from column i. O(n^2) time and O(n) extra memory.
//
// The matrix kernels read log_hz in memory order, without sorting it. They mask each element by
// comparing the row's span with the column's event slot (see risk_sets/risk_sets.h), and multiply a
// row that is tied with the column's event by that event's Efron coefficient. A column's sum is
// then its event's denominator, from which ops/cox/group_loss.h computes the loss.
//
// The kernels skip the diagonal. It is added here in double, because a good model's term is the
// small difference between a column's sum and its diagonal element.
//
// An element outside its column's risk set is ignored, may be NaN, and has the gradient 0. NaN in a
// risk set makes the loss and the whole gradient NaN.
#pragma once

#include "core/executor.h"
#include "ops/cox/column_sums.h"
#include "ops/cox/group_loss.h"
#include "ops/cox/square/api.h"

namespace survext::SURVEXT_TARGET {

// The widest vector load of a matrix kernel. Arrays that the kernels read are padded by this much.
constexpr int kSquarePadding = 16;

// V is opmath_t or a SIMD vector of it. Indices and slots are exact in it, because n <= 2^22.
template <class V>
struct SquareRow {
  V index, entry_slot, exit_slot, weight;
};

template <class V>
struct SquareColumn {
  V index;
  V event_slot;  // 0 for a column without an event; no row is at risk there.
  V efron_coefficient;
};

template <class V>
SURVEXT_INLINE auto is_at_risk(const SquareRow<V>& row, const SquareColumn<V>& column) {
  return (row.entry_slot < column.event_slot) & (column.event_slot <= row.exit_slot);
}

template <class V>
SURVEXT_INLINE auto is_off_diagonal_at_risk(const SquareRow<V>& row,
                                            const SquareColumn<V>& column) {
  return is_at_risk(row, column) & (row.index != column.index);
}

// The multiplier of an at-risk element's hazard in its column's sum.
template <class V>
SURVEXT_INLINE V get_hazard_coefficient(const SquareRow<V>& row, const SquareColumn<V>& column) {
  return row.exit_slot == column.event_slot ? row.weight * column.efron_coefficient : row.weight;
}

// The fields of SquareRow and SquareColumn, as arrays indexed by row. The padding is never at risk.
template <class opmath_t>
struct SquareKeys {
  opmath_t *entry_slot, *exit_slot, *weight, *event_slot, *efron_coefficient;

  SquareKeys(Arena& arena, int64_t row_count)
      : entry_slot(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        exit_slot(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        weight(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        event_slot(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        efron_coefficient(arena.allocate<opmath_t>(row_count + kSquarePadding)) {}

  template <class Executor>
  SURVEXT_INLINE void fill(Executor& executor, const CoxArgs& args,
                           const RiskSets& risk_sets) const {
    const SquareKeys keys = *this;
    const Outcomes outcomes = args.outcomes;
    const bool efron = args.efron;
    executor.parallel_for(outcomes.row_count + kSquarePadding, [=](int64_t row) {
      const RiskSpan span = row < outcomes.row_count ? risk_sets.spans[row] : RiskSpan{0, 0};
      keys.entry_slot[row] = span.entry_slot;
      keys.exit_slot[row] = span.exit_slot;
      keys.weight[row] = span.is_empty() ? 0 : read_weight(outcomes, row);
      keys.event_slot[row] = span.exit_slot * span.is_event();
      keys.efron_coefficient[row] = 0;
    });
    executor.parallel_for(risk_sets.header->event_count, [=](int64_t event_index) {
      keys.efron_coefficient[risk_sets.events[event_index].row] =
          1 - get_efron_fraction(risk_sets, event_index, efron);
    });
  }
};

struct CoxSquareState {
  CoxState cox;
  LogScaledValue *off_diagonal_sums, *denominators;  // Indexed by event.

  CoxSquareState(Arena& arena, int64_t row_count)
      : cox(arena, row_count),
        off_diagonal_sums(arena.allocate<LogScaledValue>(row_count)),
        denominators(arena.allocate<LogScaledValue>(row_count)) {}
};

// For sum_square_columns. It divides the rows into partitions, and writes each column's
// off-diagonal sum over each partition as sum * exp(offset).
template <class opmath_t>
struct SquareSumParams {
  SquareKeys<opmath_t> keys;
  int64_t partition_count, partition_stride;
  opmath_t* offset;             // [partition][column]
  double* sum;                  // [partition][column]
  EventDenominator* per_event;  // Scratch for FinalizeSquareLoss.

  SquareSumParams(Arena& arena, int64_t row_count, int64_t partition_count)
      : keys(arena, row_count),
        partition_count(partition_count),
        partition_stride(ceil_div(row_count, kSquarePadding) * kSquarePadding),
        offset(arena.allocate<opmath_t>(partition_count * partition_stride)),
        sum(arena.allocate<double>(partition_count * partition_stride)),
        per_event(arena.allocate<EventDenominator>(row_count)) {}
};

template <class opmath_t>
struct PrepareSquareSums {
  CoxArgs args;
  RiskSets risk_sets;
  SquareKeys<opmath_t> keys;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    keys.fill(executor, args, risk_sets);
  }
};

// The contribution of an event's own hazard to its denominator.
SURVEXT_INLINE LogScaledValue get_diagonal_hazard(const CoxSquareArgs& args,
                                                  const RiskSets& risk_sets, int64_t event_index) {
  const int32_t row = risk_sets.events[event_index].row;
  const double log_hz = read(get_diagonal(args.log_hz), row);
  if (!is_finite(log_hz)) return {exp(log_hz), 0};
  const double efron_coefficient = 1 - get_efron_fraction(risk_sets, event_index, args.efron);
  return {read_weight(args.outcomes, row) * efron_coefficient, log_hz};
}

template <class opmath_t>
struct FinalizeSquareLoss {
  CoxSquareArgs args;
  RiskSets risk_sets;
  CoxSquareState state;
  SquareSumParams<opmath_t> params;
  VectorView loss;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int64_t event_count = risk_sets.header->event_count;
    executor.parallel_for(event_count, params.partition_count * 8, [this](int64_t event_index) {
      const Event event = risk_sets.events[event_index];
      LogScaledValue column_sum;
      for (int64_t partition = 0; partition < params.partition_count; ++partition) {
        const int64_t i = partition * params.partition_stride + event.row;
        column_sum = column_sum + LogScaledValue{params.sum[i], params.offset[i]};
      }
      const LogScaledValue denominator =
          column_sum + get_diagonal_hazard(args, risk_sets, event_index);
      state.off_diagonal_sums[event_index] = column_sum;
      state.denominators[event_index] = denominator;
      if (event_index == risk_sets.groups[event.group_index].first_event) {
        state.cox.log_scales[event.group_index] = denominator.log_scale;
      }
    });
    const auto get_denominator = [this](int64_t event_index, double /* efron_fraction */) {
      const LogScaledValue denominator = state.denominators[event_index];
      const int32_t group_index = risk_sets.events[event_index].group_index;
      return Denominator{denominator.mantissa,
                         denominator.log_scale - state.cox.log_scales[group_index]};
    };
    const CoxOutputs outputs{state.cox, loss, select_untied_path(executor, risk_sets)};
    compute_cox_loss(executor, args, risk_sets, outputs, params.per_event, get_denominator,
                     get_diagonal(args.log_hz));
  }
};

// For write_square_gradient. An off-diagonal element that is at risk gets
// get_hazard_coefficient * factor * exp(log_hz - offset). The diagonal gets `diagonal`, and every
// other element gets `*unused`, which is 0, or NaN if the loss is invalid.
template <class opmath_t>
struct SquareGradientParams {
  SquareKeys<opmath_t> keys;
  opmath_t *offset, *factor, *diagonal;  // Indexed by column.
  opmath_t* unused;
  double* per_group;  // Scratch for PrepareSquareGradient.

  SquareGradientParams(Arena& arena, int64_t row_count)
      : keys(arena, row_count),
        offset(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        factor(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        diagonal(arena.allocate<opmath_t>(row_count + kSquarePadding)),
        unused(arena.allocate<opmath_t>(1)),
        per_group(arena.allocate<double>(row_count)) {}
};

template <class opmath_t>
struct PrepareSquareGradient {
  CoxSquareArgs args;
  RiskSets risk_sets;
  CoxSquareState state;
  SquareGradientParams<opmath_t> params;
  VectorView grad_output;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    params.keys.fill(executor, args, risk_sets);
    const opmath_t unused = get_unused_gradient(state.cox.header);
    const int64_t padded_count = args.outcomes.row_count + kSquarePadding;
    executor.parallel_for(padded_count, [=, params = params](int64_t column) {
      params.offset[column] = 0;
      params.factor[column] = params.diagonal[column] = unused;
      if (column == 0) *params.unused = unused;
    });
    if (state.cox.header->status & kInvalid) return;

    const TermGradient term_gradient(grad_output, args.reduction, state.cox.header);
    const GroupGradient group_gradient(executor, args, risk_sets, state.cox, term_gradient,
                                       params.per_group);
    executor.parallel_for(risk_sets.header->event_count, 8, [&, this](int64_t event_index) {
      const Event event = risk_sets.events[event_index];
      const LogScaledValue column_sum = state.off_diagonal_sums[event_index];
      const LogScaledValue denominator = state.denominators[event_index];
      // d objective / d denominator, in the denominator's scale.
      const double factor = group_gradient(event.group_index) /
                            risk_sets.get_group_size(event.group_index) / denominator.mantissa;
      if (column_sum.mantissa != 0) {
        params.offset[event.row] = column_sum.log_scale;
        params.factor[event.row] =
            rescale_to({factor, column_sum.log_scale}, denominator.log_scale);
      }
      const LogScaledValue hazard = get_diagonal_hazard(args, risk_sets, event_index);
      if (hazard.mantissa != 0) {
        params.diagonal[event.row] =
            factor * rescale_to(hazard, denominator.log_scale) -
            term_gradient(event.row) * read_weight(args.outcomes, event.row);
      }
    });
  }
};

// The matrix kernels and their launch configuration, defined in cpu.cpp and cuda.cu.
int select_square_partition_count(const Device&, int64_t row_count);

template <class T, class opmath_t>
void sum_square_columns(const Device&, const MatrixView& log_hz, const SquareSumParams<opmath_t>&);

template <class T, class opmath_t>
void write_square_gradient(const Device&, const MatrixView& log_hz,
                           const SquareGradientParams<opmath_t>&, const MatrixView& grad);

inline int64_t get_cox_square_state_bytes(int64_t row_count) {
  return get_workspace_bytes<CoxSquareState>(row_count);
}

template <class Device>
void run_cox_square_forward(const LaunchContext& context, const CoxSquareArgs& args,
                            const VectorView& loss) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto state = view_layout<CoxSquareState>(device, args.state, row_count);
  dispatch_float_dtype(args.log_hz.dtype, [&](auto element) {
    using T = decltype(element);
    using opmath_t = opmath_type<T>;
    const auto params = allocate_workspace<SquareSumParams<opmath_t>>(
        device, row_count, select_square_partition_count(device, row_count));
    device.run_stage(row_count, PrepareSquareSums<opmath_t>{args, risk_sets, params.keys});
    sum_square_columns<T>(device, args.log_hz, params);
    device.run_stage(row_count, FinalizeSquareLoss<opmath_t>{args, risk_sets, state, params, loss});
  });
}

template <class Device>
void run_cox_square_backward(const LaunchContext& context, const CoxSquareArgs& args,
                             const VectorView& grad_output, const MatrixView& grad) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto state = view_layout<CoxSquareState>(device, args.state, row_count);
  dispatch_float_dtype(args.log_hz.dtype, [&](auto element) {
    using T = decltype(element);
    using opmath_t = opmath_type<T>;
    const auto params = allocate_workspace<SquareGradientParams<opmath_t>>(device, row_count);
    device.run_stage(row_count,
                     PrepareSquareGradient<opmath_t>{args, risk_sets, state, params, grad_output});
    write_square_gradient<T>(device, args.log_hz, params, grad);
  });
}

template <class Device>
constexpr CoxSquareEntryPoints kCoxSquareEntryPoints{
    get_cox_square_state_bytes, run_cox_square_forward<Device>, run_cox_square_backward<Device>};

}  // namespace survext::SURVEXT_TARGET
