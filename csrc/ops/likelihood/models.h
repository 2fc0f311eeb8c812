// The formulas of the three models. common.h defines interior and boundary columns.
//
// V is a scalar, or a SIMD vector with one lane for each item, so the functions select values and
// do not branch on them. Time is a type whose differences are V. Each model has:
//
//   Interior            The element formula of the interior columns.
//   make_plan(labels, at_time, at_start, point_count)
//                       The Plan of valid labels. The two locations are those of `time` in cells
//                       that are closed on the right, and of `start` in cells closed on the left.
//                       A censored item of zero duration gets no column.
//   compute_boundary_term<opmath_t>(weights, log_hz, has_start, derivatives)
//                       The boundary columns' part of the unweighted term, and its derivatives.
#pragma once

#include "ops/likelihood/items.h"

namespace survext::SURVEXT_TARGET {

constexpr int kBoundaryCount = 4;

// The boundaries that a model uses. The others have the weight 0.
struct BoundaryRange {
  int begin, end;

  SURVEXT_HOST_DEVICE bool contains(int boundary) const {
    return boundary >= begin && boundary < end;
  }
};

SURVEXT_HOST_DEVICE BoundaryRange get_boundary_range(HazardModel model, bool has_start) {
  if (model == HazardModel::flexible) return {has_start ? 0 : 2, 4};
  return {has_start && model == HazardModel::piecewise ? 1 : 2, 3};
}

// The interior columns [begin, end), which may be empty with begin > end.
template <class Index>
struct InteriorColumns {
  Index begin, end;

  // The two columns before the interior and the two after it, which may not exist.
  SURVEXT_INLINE Index get_boundary_column(int boundary) const {
    return (boundary < 2 ? begin : end) + (boundary - 2);
  }
};

// If two boundaries are the same column, the later boundary has all of the weight.
template <class V>
struct BoundaryWeights {
  V integral[kBoundaryCount];
  V event[2];  // The weights of boundaries 2 and 3 in the hazard at the event; 0 without one.
};

// What an item's labels and grid determine, before log_hz is read.
template <class V, class Index>
struct Plan {
  InteriorColumns<Index> columns;
  BoundaryWeights<V> weights;
};

template <class V, class Time>
struct Labels {
  Time start, time;  // `start` is 0 unless has_start.
  V event;           // 0 or 1
  bool has_start;
};

SURVEXT_INLINE ExactTime clamp_to_zero(ExactTime time) {
  return time.high < 0 ? ExactTime{0, 0} : time;
}

template <class V>
SURVEXT_INLINE V clamp_to_zero(V time) {
  return max(time, V{});
}

SURVEXT_INLINE double to_number(ExactTime time) { return time.high + time.low; }

template <class V>
SURVEXT_INLINE V to_number(V time) {
  return time;
}

// The element formula weight * exp(log_hz).
struct WeightedHazard {
  static constexpr bool kHasWeights = true;

  template <class opmath_t, class V>
  static SURVEXT_INLINE V compute_value(V weight, V log_hz) {
    return weight * math::exp(log_hz);
  }

  template <class V>
  static SURVEXT_INLINE V compute_derivative(V weight, V log_hz) {
    return weight * math::exp(log_hz);
  }
};

// The element formula log(1 + exp(logit)), which is -log(1 - hazard) for a logistic hazard.
// Every column has the weight 1, so only the derivative applies one, as a factor of the gradient.
struct Softplus {
  static constexpr bool kHasWeights = false;

  // With z = exp(-|logit|) and s = z / (2 + z) <= 1/3, log(1 + z) is the series of 2 atanh(s),
  // which keeps its relative accuracy however small z is.
  template <class opmath_t, class V>
  static SURVEXT_INLINE V compute_value(V, V logit) {
    constexpr int kTermCount = sizeof(opmath_t) == 4 ? 7 : 16;
    const V z = math::exp(min(logit, -logit)), s = z / (2 + z), square = s * s;
    V series = V{} + opmath_t{2} / (2 * kTermCount - 1);
    SURVEXT_UNROLL
    for (int j = kTermCount - 2; j >= 0; --j) series = series * square + opmath_t{2} / (2 * j + 1);
    return max(logit, V{}) + s * series;
  }

  template <class V>
  static SURVEXT_INLINE V compute_derivative(V weight, V logit) {
    return weight / (1 + math::exp(-logit));
  }
};

// Returns the sum of weight * exp(log_hz) over the boundaries of `model`, and writes each summand.
template <class V>
SURVEXT_INLINE V integrate_boundaries(HazardModel model, const BoundaryWeights<V>& weights,
                                      const V (&log_hz)[kBoundaryCount], bool has_start,
                                      V (&summands)[kBoundaryCount]) {
  V integral{};
  SURVEXT_UNROLL
  for (int j = 0; j < kBoundaryCount; ++j) {
    summands[j] = V{};
    if (!get_boundary_range(model, has_start).contains(j)) continue;
    summands[j] = weights.integral[j] > 0 ? weights.integral[j] * math::exp(log_hz[j]) : V{};
    integral += summands[j];
  }
  return integral;
}

// The hazard h is exp(log_hz) at the grid points, linear between them, and constant beyond the
// ends. The term is the integral of h from `start` to `time`, minus event * log h(time).
//
// The boundaries are the columns at both ends of the cells of `start` and of `time`. The interior
// columns have the grid's trapezoid weights.
struct FlexibleModel {
  static constexpr HazardModel kModel = HazardModel::flexible;
  using Interior = WeightedHazard;

  // h(time) = left * h(grid[cell]) + right * h(grid[cell + 1])
  template <class V>
  struct Interpolation {
    V left, right;
  };

  template <class V, class Time, class Location>
  static SURVEXT_INLINE Interpolation<V> interpolate(Time time, const Location& location,
                                                     int32_t point_count) {
    const V zero{}, one = zero + 1;
    const Time left = location.get_point(0), right = location.get_point(1);
    const auto is_before = location.cell < 0, is_after = location.cell == point_count - 1;
    const V width = (is_before | is_after) ? one : right - left;
    return {is_before  ? zero
            : is_after ? one
                       : (right - time) / width,
            is_before  ? one
            : is_after ? zero
                       : (time - left) / width};
  }

  template <class V, class Time, class Location>
  static SURVEXT_INLINE auto make_plan(const Labels<V, Time>& labels, const Location& at_time,
                                       const Location& at_start, int32_t point_count) {
    using Index = decltype(at_time.cell);
    const V zero{}, one = zero + 1;
    const Index last = at_time.cell, first = labels.has_start ? at_start.cell : Index{} - 1;
    const auto is_one_cell = first >= last;
    const Time left = at_time.get_point(0);
    const auto to = interpolate<V>(labels.time, at_time, point_count);
    const auto from = labels.has_start ? interpolate<V>(labels.start, at_start, point_count)
                                       : Interpolation<V>{zero, one};

    // The trapezoid over the item's part of the cell of `time`.
    Plan<V, Index> plan{{Index{}, last}, {{}, {labels.event * to.left, labels.event * to.right}}};
    V(&integral)[kBoundaryCount] = plan.weights.integral;
    const V half_length = (is_one_cell ? labels.time - labels.start : labels.time - left) / 2;
    integral[2] = half_length * ((is_one_cell ? from.left : one) + to.left);
    integral[3] = half_length * ((is_one_cell ? from.right : zero) + to.right);

    // Boundary 2 also has a weight in the previous cell.
    const V half_previous_width = (left - at_time.get_point(-1)) / 2;
    if (!labels.has_start) {
      integral[2] += is_one_cell ? zero : last == 0 ? to_number(left) : half_previous_width;
      return plan;
    }
    const Time right = at_start.get_point(1);
    const V half_first_length = is_one_cell ? zero : (right - labels.start) / 2;
    const V first_right_weight = half_first_length * (from.right + one);
    const auto has_whole_cell = first + 1 < last;
    integral[0] = is_one_cell ? zero : half_first_length * from.left;
    integral[1] = has_whole_cell ? first_right_weight + (at_start.get_point(2) - right) / 2 : zero;
    integral[2] += has_whole_cell ? half_previous_width : first_right_weight;
    plan.columns.begin = min(first, last) + 2;
    return plan;
  }

  template <class opmath_t, class V>
  static SURVEXT_INLINE V compute_boundary_term(const BoundaryWeights<V>& weights,
                                                const V (&log_hz)[kBoundaryCount], bool has_start,
                                                V (&derivatives)[kBoundaryCount]) {
    const V zero{}, log_zero = zero - static_cast<opmath_t>(kInfinity);
    const V integral = integrate_boundaries(kModel, weights, log_hz, has_start, derivatives);
    // log h(time) is a log-sum-exp of two columns, so that a log hazard of -200 does not underflow.
    const V left = weights.event[0] > 0 ? log_hz[2] : log_zero;
    const V right = weights.event[1] > 0 ? log_hz[3] : log_zero;
    const auto is_left_greater = left > right;
    const V max_log_hz = is_left_greater ? left : right;
    const V ratio =
        math::exp((is_left_greater ? right : left) - (max_log_hz == log_zero ? zero : max_log_hz));
    const V left_hazard = is_left_greater ? weights.event[0] : weights.event[0] * ratio;
    const V right_hazard = is_left_greater ? weights.event[1] * ratio : weights.event[1];
    const V hazard = left_hazard + right_hazard;
    const V inverse = max_log_hz > log_zero ? 1 / hazard : zero;
    derivatives[2] -= left_hazard * inverse;
    derivatives[3] -= right_hazard * inverse;
    return weights.event[0] + weights.event[1] > 0 ? integral - (max_log_hz + math::log(hazard))
                                                   : integral;
  }
};

// The hazard is exp(log_hz[k]) on interval k, which is cell k - 1 of the cuts, and is 0 before time
// 0. The term is the sum of exposure * exp(log_hz), minus event * log_hz at `time`.
//
// Boundaries 1 and 2 are the intervals of `start` and `time`. The weight of an interior column is
// the length of its interval.
struct PiecewiseModel {
  static constexpr HazardModel kModel = HazardModel::piecewise;
  using Interior = WeightedHazard;

  template <class V, class Time, class Location>
  static SURVEXT_INLINE auto make_plan(const Labels<V, Time>& labels, const Location& at_time,
                                       const Location& at_start, int32_t) {
    using Index = decltype(at_time.cell);
    const Index last = at_time.cell;
    const V last_exposure = labels.time - at_time.get_point(0);
    Plan<V, Index> plan{{Index{}, last + 1}, {{}, {labels.event}}};
    if (!labels.has_start) {
      plan.weights.integral[2] = last < 0 ? to_number(labels.time) : last_exposure;
      return plan;
    }
    const Time start = clamp_to_zero(labels.start);
    const auto is_one_interval = at_start.cell >= last;
    plan.weights.integral[1] = is_one_interval ? V{} : at_start.get_point(1) - start;
    plan.weights.integral[2] = is_one_interval ? labels.time - start : last_exposure;
    plan.columns.begin = min(at_start.cell, last) + 2;
    return plan;
  }

  template <class opmath_t, class V>
  static SURVEXT_INLINE V compute_boundary_term(const BoundaryWeights<V>& weights,
                                                const V (&log_hz)[kBoundaryCount], bool has_start,
                                                V (&derivatives)[kBoundaryCount]) {
    const V integral = integrate_boundaries(kModel, weights, log_hz, has_start, derivatives);
    derivatives[2] -= log_hz[2] > static_cast<opmath_t>(-kInfinity) ? weights.event[0] : V{};
    return weights.event[0] > 0 ? integral - log_hz[2] : integral;
  }
};

// The probability of an event in interval k, given survival to its start, is sigmoid(logit[k]). The
// term has one Bernoulli term for each interval from column `start` to column `time`.
//
// Boundary 2 is column `time`, and its integral weight is 1 if the item has any interval.
struct DiscreteModel {
  static constexpr HazardModel kModel = HazardModel::discrete;
  using Interior = Softplus;

  // The cells of the two locations are the columns themselves.
  template <class V, class Time, class Location>
  static SURVEXT_INLINE auto make_plan(const Labels<V, Time>& labels, const Location& at_time,
                                       const Location& at_start, int32_t) {
    Plan<V, decltype(at_time.cell)> plan{{at_start.cell, at_time.cell}, {{}, {labels.event}}};
    plan.weights.integral[2] = at_start.cell <= at_time.cell ? V{} + 1 : V{};
    return plan;
  }

  template <class opmath_t, class V>
  static SURVEXT_INLINE V compute_boundary_term(const BoundaryWeights<V>& weights,
                                                const V (&logits)[kBoundaryCount], bool,
                                                V (&derivatives)[kBoundaryCount]) {
    const V zero{}, sign = 1 - 2 * weights.event[0], signed_logit = sign * logits[2];
    const auto has_interval = weights.integral[2] > 0;
    for (V& derivative : derivatives) derivative = zero;
    derivatives[2] = has_interval ? Softplus::compute_derivative(sign, signed_logit) : zero;
    return has_interval ? Softplus::compute_value<opmath_t>(zero, signed_logit) : zero;
  }
};

// Calls `callback(Model{})`.
template <class Fn>
void dispatch_model(HazardModel model, Fn callback) {
  if (model == HazardModel::flexible) callback(FlexibleModel{});
  else if (model == HazardModel::piecewise) callback(PiecewiseModel{});
  else callback(DiscreteModel{});
}

// Calls `callback(T{})` for a dtype whose opmath_type is opmath_t.
template <class opmath_t, class Fn>
void dispatch_element_type(Dtype dtype, Fn callback) {
  dispatch_float_dtype(dtype, [&](auto element) {
    if constexpr (std::is_same_v<opmath_type<decltype(element)>, opmath_t>) callback(element);
  });
}

using ItemPlan = Plan<double, int32_t>;

// `columns.end` of an item that is not active, whose grid may be invalid and must not be used.
constexpr int32_t kInactiveEnd = -2;

template <class Model>
SURVEXT_INLINE ItemPlan make_item_plan(const RowGrid& grid,
                                       const Labels<double, ExactTime>& labels) {
  using Location = RowGrid::Location;
  if constexpr (Model::kModel == HazardModel::discrete) {
    return Model::make_plan(labels, Location{grid, static_cast<int32_t>(labels.time.high)},
                            Location{grid, static_cast<int32_t>(labels.start.high)}, 0);
  } else {
    return Model::make_plan(labels, grid.locate<false>(labels.time),
                            labels.has_start ? grid.locate<true>(labels.start) : Location{grid, -1},
                            grid.get_size());
  }
}

template <class Model>
SURVEXT_INLINE ItemPlan make_item_plan(const LikelihoodArgs& args, int32_t row, const Item& item) {
  if (!item.is_active) return {{0, kInactiveEnd}, {}};
  const Outcome& outcome = item.outcome;
  return make_item_plan<Model>(RowGrid{args.grid, row},
                               {outcome.start, outcome.time, static_cast<double>(outcome.event),
                                is_present(args.outcomes.start)});
}

}  // namespace survext::SURVEXT_TARGET
