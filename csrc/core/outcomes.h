// Reads one row of Outcomes, of any dtypes, and applies the validity rules that every operator
// shares. A violated rule sets its Status bit; Python turns the bits into error messages.
//
// A row of weight 0 is masked: it is valid whatever its other values are.
#pragma once

#include "core/views.h"

namespace survext::SURVEXT_TARGET {

// The time high + low, exactly. `low` is nonzero only for an integer of at least 2^53 in magnitude,
// such as a timestamp in nanoseconds, which a double alone would round.
struct ExactTime {
  double high, low;
};

template <class T>
SURVEXT_INLINE ExactTime to_exact_time(T time) {
  if constexpr (std::is_integral_v<T>) {
    const int64_t low = time > -(int64_t{1} << 53) && time < int64_t{1} << 53 ? 0 : time & 2047;
    return {static_cast<double>(time - low), static_cast<double>(low)};
  } else {
    return {time, 0};
  }
}

// The result may be rounded, but its sign is exact.
SURVEXT_INLINE double operator-(ExactTime a, ExactTime b) {
  return (a.high - b.high) + (a.low - b.low);
}

SURVEXT_INLINE ExactTime read_exact_time(const VectorView& times, int64_t row) {
  if (times.dtype == Dtype::int64) return to_exact_time(get_element<int64_t>(times, row));
  return {read(times, row), 0};
}

SURVEXT_INLINE double read_weight(const Outcomes& outcomes, int64_t row) {
  return is_present(outcomes.weight) ? read(outcomes.weight, row) : 1;
}

// Returns `rule` or 0, without a branch.
SURVEXT_INLINE int32_t flag_if(bool is_violated, Status rule) {
  return is_violated * static_cast<int32_t>(rule);
}

// Status bits that an executor can reduce.
struct StatusUnion {
  int32_t bits = 0;
};

SURVEXT_INLINE StatusUnion operator+(StatusUnion a, StatusUnion b) { return {a.bits | b.bits}; }

struct Outcome {
  ExactTime start, time;  // `start` is 0 if the outcomes have none.
  double weight;
  bool event;
  int32_t status;  // The Status bits of the rules that the row violates.
};

SURVEXT_INLINE Outcome read_outcome(const Outcomes& outcomes, int64_t row) {
  Outcome outcome{{0, 0}, read_exact_time(outcomes.time, row), 1, false, 0};
  int32_t status =
      flag_if(!((outcome.time.high >= 0) & (outcome.time.high < kInfinity)), kInvalidTime);
  if (SURVEXT_LIKELY(outcomes.event.dtype == Dtype::uint8)) {
    const uint8_t code = get_element<uint8_t>(outcomes.event, row);
    outcome.event = code == 1;
    status |= flag_if(code > 1, kInvalidEvent);
  } else {
    const double code = read(outcomes.event, row);
    outcome.event = code == 1;
    status |= flag_if(!outcome.event & (code != 0), kInvalidEvent);
  }
  if (is_present(outcomes.start)) {
    outcome.start = read_exact_time(outcomes.start, row);
    const double duration = outcome.time - outcome.start;
    status |= flag_if(!is_finite(outcome.start.high), kNonFiniteStart) |
              flag_if(duration < 0, kStartAfterTime) |
              flag_if((duration == 0) & outcome.event, kEventAtStart);
  }
  if (is_present(outcomes.weight)) {
    outcome.weight = read(outcomes.weight, row);
    status |= flag_if(!((outcome.weight > 0) & (outcome.weight < kInfinity)), kInvalidWeight);
    status *= outcome.weight != 0;
  }
  outcome.status = status;
  return outcome;
}

// Whether a row has a term in a full likelihood: it is valid and not masked, and it has an event or
// a positive duration.
SURVEXT_INLINE bool is_active(const Outcome& outcome) {
  return (outcome.status == 0) & (outcome.weight > 0) &
         (outcome.event | (outcome.time - outcome.start > 0));
}

// StaticDtype for all the outcomes at once: uint8 events, `time` and `start` of dtype kTime, int64
// strata and float32 weights, with the presence of each optional field a constant too.
template <Dtype kTime, bool kHasStart, bool kHasStrata, bool kHasWeight>
struct StaticOutcomeDtypes {
  static SURVEXT_INLINE Outcomes specialize(const Outcomes& outcomes) {
    return {outcomes.row_count,
            StaticDtype<Dtype::uint8>::specialize(outcomes.event),
            StaticDtype<kTime>::specialize(outcomes.time),
            kHasStart ? StaticDtype<kTime>::specialize(outcomes.start) : VectorView{},
            kHasStrata ? StaticDtype<Dtype::int64>::specialize(outcomes.strata) : VectorView{},
            kHasWeight ? StaticDtype<Dtype::float32>::specialize(outcomes.weight) : VectorView{}};
  }
};

struct DynamicOutcomeDtypes {
  static SURVEXT_INLINE const Outcomes& specialize(const Outcomes& outcomes) { return outcomes; }
};

// Whether a StaticOutcomeDtypes describes these outcomes.
SURVEXT_INLINE bool has_common_dtypes(const Outcomes& outcomes) {
  const auto is_omitted_or_has_dtype = [](Dtype dtype, const VectorView& view) {
    return !is_present(view) || view.dtype == dtype;
  };
  const Dtype time = outcomes.time.dtype;
  return (time == Dtype::float32 || time == Dtype::float64 || time == Dtype::int64) &&
         outcomes.event.dtype == Dtype::uint8 && is_omitted_or_has_dtype(time, outcomes.start) &&
         is_omitted_or_has_dtype(Dtype::int64, outcomes.strata) &&
         is_omitted_or_has_dtype(Dtype::float32, outcomes.weight);
}

// Calls `callback(std::bool_constant<condition>{})`. Unless kCanBeTrue, `condition` must be false.
template <bool kCanBeTrue = true, class Fn>
SURVEXT_INLINE void dispatch_bool([[maybe_unused]] bool condition, Fn callback) {
  if constexpr (kCanBeTrue) {
    if (condition) return callback(std::true_type{});
  }
  callback(std::false_type{});
}

// Calls `callback` with the StaticOutcomeDtypes of outcomes that satisfy has_common_dtypes. An
// operator that never has `start` or `weight` says so, to compile 6 loops instead of 24.
template <bool kAllowsStartAndWeight, class Fn>
SURVEXT_INLINE void dispatch_outcome_dtypes(const Outcomes& outcomes, Fn callback) {
  dispatch_bool<kAllowsStartAndWeight>(is_present(outcomes.start), [&](auto has_start) {
    dispatch_bool(is_present(outcomes.strata), [&](auto has_strata) {
      dispatch_bool<kAllowsStartAndWeight>(is_present(outcomes.weight), [&](auto has_weight) {
        constexpr bool kStart = decltype(has_start)::value, kStrata = decltype(has_strata)::value;
        constexpr bool kWeight = decltype(has_weight)::value;
        if (outcomes.time.dtype == Dtype::float32) {
          callback(StaticOutcomeDtypes<Dtype::float32, kStart, kStrata, kWeight>{});
        } else if (outcomes.time.dtype == Dtype::float64) {
          callback(StaticOutcomeDtypes<Dtype::float64, kStart, kStrata, kWeight>{});
        } else {
          callback(StaticOutcomeDtypes<Dtype::int64, kStart, kStrata, kWeight>{});
        }
      });
    });
  });
}

}  // namespace survext::SURVEXT_TARGET
