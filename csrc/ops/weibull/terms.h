// One row's term of the Weibull likelihood and its derivatives, for scalars and SIMD vectors alike.
//
// With the log scale a, the log shape b and k = exp(b), the cumulative hazard is H(t) = exp(z(t)),
// where z(t) = k (log t - a). A row's term is
//
//   H(time) - H(start) - event * (b - log time + z(time)).
//
// An event in (time, time_upper] is instead censored at `time`, and adds -log(1 - exp(-I)), where
// I = H(time_upper) - H(time). No two hazards are subtracted: over a period (s, t] the hazard's
// integral is H(t) * -expm1(k log(s / t)), so a short period loses no accuracy.
#pragma once

#include "algorithms/interval_censoring.h"
#include "core/loss_reduction.h"
#include "ops/weibull/api.h"

namespace survext::SURVEXT_TARGET {

// The indices of the values that describe a period (s, t].
enum PeriodField {
  kLogEnd,       // log t
  kIsUsed,       // 1 or 0. An unused period has t = 1.
  kBeginRatio,   // s / t
  kLengthRatio,  // (t - s) / t
  kPeriodFieldCount
};

// The indices of the values that describe a row. kExposure begins those of (start, time], and
// kCensoring those of (time, time_upper].
enum WeibullField {
  kLogScale,
  kLogShape,
  kIsExactEvent,
  kExposure,
  kCensoring = kExposure + kPeriodFieldCount,
  kWeibullFieldCount = kCensoring + kPeriodFieldCount
};

// Whether a positive time is a normal number in opmath_t.
template <class opmath_t, class Real>
SURVEXT_INLINE bool is_in_range(Real time) {
  return sizeof(opmath_t) == 8 || (time > Real{1e-37}) & (time < Real{1e38});
}

template <class opmath_t, class SetField>
SURVEXT_INLINE void describe_period(int first_field, bool is_used, ExactTime begin, ExactTime end,
                                    bool has_begin, SetField set_field) {
  const double time = is_used ? end.high : 1;
  set_field(first_field + kLogEnd,
            is_in_range<opmath_t>(time) ? math::log(static_cast<opmath_t>(time)) : math::log(time));
  set_field(first_field + kIsUsed, is_used);
  if (!has_begin) return;
  const double inverse_end = is_used & (begin.high > 0) ? 1 / end.high : 0;
  set_field(first_field + kBeginRatio, inverse_end > 0 ? begin.high * inverse_end : 0);
  set_field(first_field + kLengthRatio, inverse_end > 0 ? (end - begin) * inverse_end : 1);
}

// Calls set_field(index, value) for each field that WeibullFormula reads, and returns the
// row's weight and status. An invalid or masked row gets the term 0.
template <class opmath_t, class SetField>
SURVEXT_INLINE LossSums describe_weibull_row(const WeibullArgs& args, int64_t row,
                                             SetField set_field) {
  Outcome outcome = read_outcome(args.outcomes, row);
  const bool has_shape = args.log_params.column_count == 2, has_upper = is_present(args.time_upper);
  const ExactTime upper = has_upper ? read_exact_time(args.time_upper, row) : ExactTime{};
  const bool is_inexact = has_upper && apply_time_upper(outcome, upper);
  const bool has_term = is_active(outcome), is_exact = has_term & outcome.event & !is_inexact;
  const bool has_exposure = has_term & (outcome.time.high > 0);

  const auto read_parameter = [&](int column) {
    const double value =
        read(flatten(args.log_params), get_flat_index(args.log_params, row, column));
    return has_term ? value : 0;
  };
  const double log_scale = read_parameter(0), log_shape = has_shape ? read_parameter(1) : 0;
  set_field(kLogScale, log_scale);
  set_field(kLogShape, log_shape);
  set_field(kIsExactEvent, is_exact);
  describe_period<opmath_t>(kExposure, has_exposure, outcome.start, outcome.time,
                            is_present(args.outcomes.start), set_field);
  if (has_upper) {
    describe_period<opmath_t>(kCensoring, has_term & is_inexact & (upper.high < kInfinity),
                              outcome.time, upper, true, set_field);
  }
  return {0, outcome.weight,
          outcome.status | flag_if(has_shape & is_exact & !has_exposure, kEventAtZero)};
}

template <class Value>
struct WeibullTerm {
  Value value, scale_derivative, shape_derivative;  // In a and in b.
};

// Evaluates the formula. Value is opmath_t, or a SIMD vector of it.
template <class opmath_t, class Value>
class WeibullFormula {
 public:
  // get_field(index) returns the Value of a field. `shape` is exp of the field kLogShape.
  template <class GetField>
  static SURVEXT_INLINE WeibullTerm<Value> compute_term(const WeibullArgs& args, Value shape,
                                                        GetField get_field) {
    const Value zero{}, log_scale = get_field(kLogScale), log_shape = get_field(kLogShape);
    const bool has_shape = args.log_params.column_count == 2;
    const auto get_share = [&](int period) {
      return compute_share(shape, get_field(period + kBeginRatio),
                           get_field(period + kLengthRatio));
    };

    const Value log_time = get_field(kExposure + kLogEnd), z = shape * (log_time - log_scale);
    const Value cumulative_hazard = get_field(kExposure + kIsUsed) != 0 ? math::exp(z) : zero;
    const Share share =
        is_present(args.outcomes.start) ? get_share(kExposure) : Share{zero + 1, {}};
    const Value integral = cumulative_hazard * share.value;
    const auto is_event = get_field(kIsExactEvent) != 0;
    const Value event_log_hz = has_shape ? log_shape - log_time + z : -log_scale;
    // A NaN parameter is invalid even in a row without exposure.
    const auto has_nan = (log_scale != log_scale) | (log_shape != log_shape);
    WeibullTerm<Value> term{
        has_nan ? log_scale + log_shape : integral - (is_event ? event_log_hz : zero),
        shape * (get_field(kIsExactEvent) - integral),
        (cumulative_hazard > 0 ? z * integral + cumulative_hazard * share.shape_derivative : zero) -
            (is_event ? 1 + z : zero)};
    if (!is_present(args.time_upper)) return term;

    const Value upper_z = shape * (get_field(kCensoring + kLogEnd) - log_scale);
    const Share upper_share = get_share(kCensoring);
    const Value log_integral = upper_z + math::log(upper_share.value);
    const Value interval_integral = math::exp(min(log_integral, zero + opmath_t{-kNegligibleLog}));
    const Value survival = math::exp(-interval_integral);
    const Value probability = compute_complement(-interval_integral, survival);
    const auto is_negligible = log_integral < opmath_t{kNegligibleLog};
    const Value value = is_negligible ? -log_integral : -compute_log(probability, survival);
    // The derivative of `value` in log_integral.
    const Value slope = is_negligible ? zero - 1 : -interval_integral * survival / probability;
    const auto has_interval = get_field(kCensoring + kIsUsed) != 0;
    term.value += has_interval ? value : zero;
    term.scale_derivative -= has_interval ? slope * shape : zero;
    term.shape_derivative +=
        has_interval ? slope * (upper_z + upper_share.shape_derivative / upper_share.value) : zero;
    return term;
  }

 private:
  // 1 - H(s) / H(t), and its derivative in b.
  struct Share {
    Value value, shape_derivative;
  };

  static SURVEXT_INLINE Share compute_share(Value shape, Value begin_ratio, Value length_ratio) {
    const Value exponent = shape * compute_log(begin_ratio, length_ratio);
    const Value power = math::exp(exponent);
    return {compute_complement(exponent, power), power > 0 ? -exponent * power : Value{}};
  }

  // log x for 0 <= x <= 1. Near 1, `complement` = 1 - x corrects the rounding of x.
  static SURVEXT_INLINE Value compute_log(Value x, Value complement) {
    const Value result = math::log(x);
    return complement > opmath_t{0.5} ? result
           : x < 1                    ? result * (complement / (1 - x))
                                      : -complement;
  }

  // 1 - exp(x) for x <= 0, given power = exp(x). Near 0, it is the Taylor series.
  static SURVEXT_INLINE Value compute_complement(Value x, Value power) {
    Value series = Value{} + 1;
    SURVEXT_UNROLL
    for (int degree = sizeof(opmath_t) == 4 ? 8 : 15; degree > 1; --degree) {
      series = 1 + x * (opmath_t{1} / degree) * series;
    }
    return x > opmath_t{-0.5} ? -x * series : 1 - power;
  }
};

}  // namespace survext::SURVEXT_TARGET
