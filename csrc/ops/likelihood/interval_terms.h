// The part of the likelihood that `time_upper` adds, for both models that take it.
//
// For an event in (time, time_upper], -log((S(time) - S(time_upper)) / S(start)) is the term of a
// row censored at `time`, which the row pass computes, plus -log(1 - exp(-H)). H is the integral of
// the hazard over (time, time_upper]. It is computed directly and on a log scale, so neither a
// narrow interval nor a log hazard of -1000 loses accuracy.
#pragma once

#include "ops/likelihood/state.h"

namespace survext::SURVEXT_TARGET {

// H for one interval-censored item.
class IntervalIntegral {
 public:
  SURVEXT_INLINE IntervalIntegral(const LikelihoodArgs& args, ItemIndex index, const Item& item)
      : args_(args), grid_{args.grid, index.row}, offset_(get_item_offset(args.log_hz, index)) {
    const Labels<double, ExactTime> labels{item.outcome.time, item.time_upper, 0, true};
    const auto at_end = grid_.locate<false>(labels.time),
               at_start = grid_.locate<true>(labels.start);
    plan_ = args.model == HazardModel::flexible
                ? FlexibleModel::make_plan(labels, at_end, at_start, grid_.get_size())
                : PiecewiseModel::make_plan(labels, at_end, at_start, grid_.get_size());
    double scaled_sum = 0;
    for_each_column([&, this](int32_t, double weight, double log_hz) {
      if (log_hz == -kInfinity) return;
      const double ratio = exp(-fabs(log_hz - log_scale_));
      scaled_sum = log_hz > log_scale_ ? scaled_sum * ratio + weight : scaled_sum + weight * ratio;
      log_scale_ = max(log_scale_, log_hz);
    });
    log_value_ = log_scale_ < kInfinity ? log_scale_ + log(scaled_sum) : kNaN;
  }

  // -log(1 - exp(-H))
  SURVEXT_INLINE double compute_term() const {
    if (log_value_ < kNegligibleLog) return -log_value_;
    const double value = exp(log_value_);
    return value < 1 ? -log(-expm1(-value)) : -log1p(-exp(-value));
  }

  // Calls callback(column, the derivative of compute_term() in that column's log hazard).
  template <class Fn>
  SURVEXT_INLINE void for_each_derivative(Fn callback) const {
    const double value = exp(min(log_value_, -kNegligibleLog));
    const double factor = log_value_ < kNegligibleLog ? -1 : -value / expm1(value);
    for_each_column([&, this](int32_t column, double weight, double log_hz) {
      callback(column, log_hz == -kInfinity ? 0 : factor * weight * exp(log_hz - log_value_));
    });
  }

 private:
  static constexpr double kNegligibleLog = -40;  // Below it, 1 - exp(-H) rounds to H.

  // Calls callback(column, weight, log hazard) for each column that has a weight in H.
  template <class Fn>
  SURVEXT_INLINE void for_each_column(Fn callback) const {
    const auto [begin, end] = plan_.columns;
    const MatrixView& log_hz = args_.log_hz.matrix;
    for (int32_t k = max(begin - 2, 0); k < min<int64_t>(end + 2, log_hz.column_count); ++k) {
      double weight = k >= begin && k < end ? grid_.get_interior_weight<double>(args_.model, k) : 0;
      SURVEXT_UNROLL
      for (int j = 0; j < kBoundaryCount; ++j) {
        weight += k == plan_.columns.get_boundary_column(j) ? plan_.weights.integral[j] : 0;
      }
      if (weight > 0)
        callback(k, weight, read(flatten(log_hz), offset_ + k * log_hz.column_stride));
    }
  }

  const LikelihoodArgs& args_;
  RowGrid grid_;
  int64_t offset_;
  ItemPlan plan_;
  double log_scale_ = -kInfinity, log_value_;
};

// Runs after the row pass. Writes the sum of the added terms, and updates an unreduced loss.
struct AddIntervalTerms {
  LikelihoodArgs args;
  const double* outcome_factors;
  VectorView loss;
  LossSums* result;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const double sum = executor.template reduce<double>(count_items(args), [this](int64_t i) {
      const ItemIndex index = split_item_index(i, args.outcomes.column_count);
      const Item item = read_item(args, args.model, index);
      if (!item.is_interval_censored) return 0.0;
      const double term = scale_weight(args, outcome_factors, index, item.outcome.weight) *
                          IntervalIntegral(args, index, item).compute_term();
      if (args.reduction == Reduction::none) write(loss, i, read(loss, i) + term);
      return term;
    });
    executor.parallel_for(1, [this, sum](int64_t) { *result = {sum, 0, 0}; });
  }
};

// Runs after the row pass has written the gradient. The two share only the row pass's boundaries 2
// and 3, which are rewritten from the saved derivatives, so that a 16-bit gradient is rounded once.
struct AddIntervalGradients {
  static constexpr int kItemCost = 40;

  LikelihoodArgs args;
  const LossHeader* header;
  const double* outcome_factors;
  const int32_t* interior_end;
  VectorView saved_derivatives[2];  // Of boundaries 2 and 3; optional.
  MatrixView grad_output;
  OutcomeMatrices grad;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    if (header->status & kInvalid) return;
    executor.parallel_for(count_items(args), kItemCost, [this](int64_t i) {
      const ItemIndex index = split_item_index(i, args.outcomes.column_count);
      const Item item = read_item(args, args.model, index);
      if (!item.is_interval_censored) return;
      const double factor =
          compute_term_gradient(args, header, outcome_factors, grad_output, index);
      IntervalIntegral(args, index, item).for_each_derivative([&](int32_t k, double derivative) {
        SURVEXT_UNROLL
        for (int j = 0; j < 2; ++j) {
          if (k == interior_end[i] + j && is_present(saved_derivatives[j])) {
            derivative += read(saved_derivatives[j], i);
          }
        }
        write(flatten(grad.matrix), get_item_offset(grad, index) + k * grad.matrix.column_stride,
              factor * derivative);
      });
    });
  }
};

}  // namespace survext::SURVEXT_TARGET
