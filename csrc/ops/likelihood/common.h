// The full likelihoods of a hazard that K columns describe: flexible, piecewise exponential and
// discrete time. models.h has the formula of each.
//
// In every model, an item's term has the same two parts:
//
// - A sum of an element formula over its interior columns, a range that its labels determine. A
//   column's weight in that sum depends only on the grid.
// - A function of at most four boundary columns, two on each side of that range, whose weights
//   depend on the item. The forward pass saves its derivatives.
//
// Every other column is ignored, may be NaN, and has the gradient 0, as does all of an inactive
// item. So one row pass, in cpu.cpp and cuda.cu, serves all the models. An invalid label or grid,
// or a NaN term, makes the loss and the whole gradient NaN.
#pragma once

#include "core/executor.h"
#include "ops/likelihood/interval_terms.h"

namespace survext::SURVEXT_TARGET {

// Computes LikelihoodState::outcome_factors, by adding groups of kGroupSize rows of the (n, T)
// weights until one row is left. An outcome whose weights are all 0 gets the factor 0.
struct ComputeOutcomeFactors {
  static constexpr int64_t kGroupSize = 64;

  MatrixView weight;
  double* partial_sums;  // (count_partial_rows(n), T)
  double* factors;

  static int64_t count_partial_rows(int64_t row_count) {
    const int64_t group_count = ceil_div(row_count, kGroupSize);
    return group_count + (group_count > 1 ? count_partial_rows(group_count) : 0);
  }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int64_t outcome_count = weight.column_count;
    MatrixView level = weight;
    double* sums = partial_sums;
    do {
      const int64_t group_count = ceil_div(level.row_count, kGroupSize);
      executor.parallel_for(group_count * outcome_count, kGroupSize, [=](int64_t i) {
        const ItemIndex index = split_item_index(i, outcome_count);
        const VectorView column = get_column(level, index.outcome);
        const int64_t begin = index.row * kGroupSize;
        double sum = 0;
        for (int64_t row = begin; row < min(begin + kGroupSize, level.row_count); ++row) {
          sum += read(column, row);
        }
        sums[i] = sum;
      });
      level = {sums, group_count, outcome_count, outcome_count, 1, Dtype::float64};
      sums += group_count * outcome_count;
    } while (level.row_count > 1);
    executor.parallel_for(outcome_count, [=, factors = factors](int64_t outcome) {
      const double sum = level.row_count == 0 ? 0 : read(flatten(level), outcome);
      factors[outcome] = sum > 0 ? 1 / sum : 0;
    });
  }
};

// The result of the row pass: the sums of each partition of the items.
struct PartialSums {
  LossSums* sums;
  int64_t count;
};

// The array has one more element, for the sum of AddIntervalTerms.
template <class Device>
PartialSums allocate_partial_sums(const Device& device, int64_t count) {
  return {allocate_array<LossSums>(device, count + 1), count};
}

struct LateRowCounts {
  int32_t active = 0, late = 0;
};

SURVEXT_INLINE LateRowCounts operator+(LateRowCounts a, LateRowCounts b) {
  return {a.active + b.active, a.late + b.late};
}

// Adds the partial sums, and checks a shared grid. The row pass checks per-row grids.
struct FinalizeLikelihood {
  LikelihoodArgs args;
  PartialSums partial;
  LossHeader* header;
  VectorView loss;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int64_t point_count = has_per_row_grids(args) ? 0 : args.grid.column_count;
    LossSums sums =
        executor.template reduce<LossSums>(partial.count + point_count, [&, this](int64_t i) {
          if (i >= point_count) return partial.sums[i - point_count];
          return LossSums{0, 0, RowGrid{args.grid, 0}.check_point(args.model, i)};
        });
    if (sums.status == 0 && is_grid_late(executor)) sums.status = kLateGrid;
    // sums.weight counts a row's weight once for each outcome or cause.
    const double outcome_count = args.outcomes.column_count;
    const double divisor = has_outcome_factors(args)       ? outcome_count
                           : args.outcomes.has_cause_codes ? sums.weight / outcome_count
                                                           : sums.weight;
    finalize_loss(executor, sums, divisor, args.reduction, count_items(args), loss, header);
  }

  // The rule kLateGrid. Without `start` the hazard is integrated from 0, which on a grid of ages or
  // dates includes time before the subjects were observed. The rule is violated if there are active
  // rows, and the grid of each is far from 0 and begins before the row's time.
  template <class Executor>
  SURVEXT_INLINE bool is_grid_late(Executor& executor) const {
    if (args.model != HazardModel::flexible || is_present(args.outcomes.start)) return false;
    const auto is_far_from_zero = [this](int32_t row) {
      return RowGrid{args.grid, row}.visit([](auto grid) { return grid.is_far_from_zero(); });
    };
    if (!has_per_row_grids(args) && !is_far_from_zero(0)) return false;
    const auto count_row = [&, this](int32_t row) {
      const Outcome outcome = read_outcome(get_column(args.outcomes, 0), row);
      if (!is_active(outcome)) return LateRowCounts{};
      // Compared in float32, so that a grid cast from the batch's own times remains valid.
      const float first = to_number(RowGrid{args.grid, row}.get_time(0)), time = outcome.time.high;
      return LateRowCounts{1, is_far_from_zero(row) && first < time};
    };
    // One row that is not late settles it, so the search doubles its range, from a short one.
    const int64_t row_count = args.outcomes.row_count;
    LateRowCounts counts;
    for (int64_t begin = 0, length = 32; begin < row_count; begin += length, length *= 2) {
      counts = counts +
               executor.template reduce<LateRowCounts>(
                   min(length, row_count - begin), [=](int64_t i) { return count_row(begin + i); });
      if (counts.late < counts.active) return false;
    }
    return counts.active > 0;
  }
};

// The row pass, defined in cpu.cpp and cuda.cu. The first function fills the state, writes each
// weighted term under Reduction::none, and returns the result of allocate_partial_sums.
template <class opmath_t>
PartialSums sum_likelihood_terms(const Device&, const LikelihoodArgs&,
                                 const LikelihoodState<opmath_t>&, const VectorView& loss);

template <class opmath_t>
void write_likelihood_gradient(const Device&, const LikelihoodArgs&,
                               const LikelihoodState<opmath_t>&, const MatrixView& grad_output,
                               const OutcomeMatrices& grad);

inline LikelihoodShape get_shape(const LikelihoodArgs& args) {
  return {count_items(args), args.outcomes.column_count, args.model, args.log_hz.matrix.dtype,
          is_present(args.outcomes.start)};
}

inline int64_t get_likelihood_state_bytes(const LikelihoodShape& shape) {
  return shape.log_hz_dtype == Dtype::float64 ? get_workspace_bytes<LikelihoodState<double>>(shape)
                                              : get_workspace_bytes<LikelihoodState<float>>(shape);
}

// Calls `callback(state, the Dtype of its derivatives)`.
template <class Fn>
void dispatch_state(const PoisonScope& device, const LikelihoodArgs& args, Fn callback) {
  const LikelihoodShape shape = get_shape(args);
  if (shape.log_hz_dtype == Dtype::float64) {
    callback(view_layout<LikelihoodState<double>>(device, args.state, shape), Dtype::float64);
  } else {
    callback(view_layout<LikelihoodState<float>>(device, args.state, shape), Dtype::float32);
  }
}

template <class Device>
void run_likelihood_forward(const LaunchContext& context, const LikelihoodArgs& args,
                            const VectorView& loss) {
  const Device device(context);
  device.advise_huge_pages(args.state, get_likelihood_state_bytes(get_shape(args)));
  dispatch_state(device, args, [&](const auto& state, Dtype) {
    if (has_outcome_factors(args)) {
      const int64_t partial_count =
          ComputeOutcomeFactors::count_partial_rows(args.outcomes.row_count) *
          args.outcomes.column_count;
      double* const partial_sums = allocate_array<double>(device, partial_count);
      device.run_stage(count_items(args), ComputeOutcomeFactors{args.outcomes.weight, partial_sums,
                                                                state.outcome_factors});
    }
    PartialSums partial = sum_likelihood_terms(device, args, state, loss);
    if (is_present(args.time_upper)) {
      device.run_stage(count_items(args), AddIntervalTerms{args, state.outcome_factors, loss,
                                                           partial.sums + partial.count++});
    }
    device.run_stage(1, FinalizeLikelihood{args, partial, state.header, loss});
  });
}

template <class Device>
void run_likelihood_backward(const LaunchContext& context, const LikelihoodArgs& args,
                             const MatrixView& grad_output, const OutcomeMatrices& grad) {
  const Device device(context);
  dispatch_state(device, args, [&](const auto& state, Dtype derivative_dtype) {
    write_likelihood_gradient(device, args, state, grad_output, grad);
    if (!is_present(args.time_upper)) return;
    const auto view_derivatives = [&](int boundary) {
      void* const data = state.derivatives[boundary];
      return VectorView{data, 1, data ? derivative_dtype : Dtype::none};
    };
    const AddIntervalGradients stage{args,
                                     state.header,
                                     state.outcome_factors,
                                     state.interior_end,
                                     {view_derivatives(2), view_derivatives(3)},
                                     grad_output,
                                     grad};
    device.run_stage(count_items(args), stage);
  });
}

template <class Device>
constexpr LikelihoodEntryPoints kLikelihoodEntryPoints{
    get_likelihood_state_bytes, run_likelihood_forward<Device>, run_likelihood_backward<Device>};

}  // namespace survext::SURVEXT_TARGET
