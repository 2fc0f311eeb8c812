// The rows that the Fine-Gray loss retains in the risk sets after a competing event, in O(n).
//
// A row with a competing event at T counts at each later event time t of its stratum with the
// weight W(t) / W(T), where W(t) = G(t-) H(t-). G is the Kaplan-Meier estimate of the censoring,
// and H that of the entry times in reverse. Let c rows be censored at a time u and e rows enter,
// and let m rows have start < u < time. Then, up to a constant that cancels,
//
//   W(t) = the product over u < t of (m + e) / (m + c).
//
// So an event group adds W(t) times a prefix sum of hazard / W(T) to its risk set, and a retained
// row's gradient is hazard / W(T) times a suffix sum over the groups.
//
// If c censorings empty the risk set and e rows enter next, G has the factor 0 / c and H has 0 / e.
// The zeros cancel and leave e / c, so a numerator or denominator of 0 counts as 1. If events empty
// the risk set (m = c = 0), the factor e / 0 is undefined, and a period ends. One also ends with
// each stratum. A row is retained only within its period, and W and the sums restart in the next.
// The log hazard of a row that is neither retained nor in a risk set is ignored, and may be NaN.
//
// A run is the endpoints with one sort key: the cause's events at one time, or the other endpoints
// at that time.
#pragma once

#include "ops/cox/fine_gray/api.h"
#include "ops/cox/hazard_gradient.h"
#include "risk_sets/causes.h"

namespace survext::SURVEXT_TARGET {

struct CompetingRow {
  int32_t row;
  int32_t next_group;  // The first event group after its exit, or the group count.
};

// What the forward pass saves.
struct Retention {
  struct Header {
    int64_t status, competing_count;
  };

  Header* header;
  CompetingRow* competing_rows;  // In order of position.
  LogScaledValue* hazards;       // Each one's hazard / W(T), or 0 if no group retains it.
  double* group_weights;         // W(t) of each event group.
  uint8_t* is_last_in_period;    // Indexed by event group.

  Retention(Arena& arena, int64_t row_count)
      : header(arena.allocate<Header>(1)),
        competing_rows(arena.allocate<CompetingRow>(row_count)),
        hazards(arena.allocate<LogScaledValue>(row_count)),
        group_weights(arena.allocate<double>(row_count)),
        is_last_in_period(arena.allocate<uint8_t>(row_count)) {}
};

// Also applies the rules for which the risk sets would need the codes.
struct ClassifyRows {
  FineGrayArgs args;
  Retention retention;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const StatusUnion status =
        executor.template reduce<StatusUnion>(args.outcomes.row_count, [args = args](int64_t row) {
          const Outcomes& outcomes = args.outcomes;
          const int32_t cause = read_cause(outcomes.event, row, INT32_MAX);
          args.is_cause[row] = cause == args.cause;
          args.is_competing[row] = (cause > 0) & (cause != args.cause);
          const bool is_empty =
              is_present(outcomes.start) &&
              read_exact_time(outcomes.time, row) - read_exact_time(outcomes.start, row) == 0;
          return StatusUnion{flag_if(cause < 0, kInvalidCause) |
                             flag_if(is_empty & (cause > 0), kEventAtStart)};
        });
    executor.parallel_for(
        1, [=, header = retention.header](int64_t) { header->status = status.bits; });
  }
};

struct Run {
  int32_t censored, entries, exits;  // The numbers before the run.
  bool starts_stratum, has_events;
  bool ends_period;
  bool has_later_group;  // In its period. If so, its competing rows are retained.
};

struct RunScratch {
  double* run_weights;  // First each run's factor of W, and then W before the run.
  int32_t* group_runs;
  int32_t* competing_runs;
  Run* runs;  // Ends with a sentinel.

  RunScratch(Arena& arena, int64_t row_count, int64_t endpoint_count)
      : run_weights(arena.allocate<double>(endpoint_count)),
        group_runs(arena.allocate<int32_t>(row_count)),
        competing_runs(arena.allocate<int32_t>(row_count)),
        runs(arena.allocate<Run>(endpoint_count + 1)) {}
};

struct EndpointCounts {
  int32_t runs = 0, groups = 0, competing = 0, censored = 0, entries = 0, exits = 0;
};

SURVEXT_INLINE EndpointCounts operator+(const EndpointCounts& a, const EndpointCounts& b) {
  return {a.runs + b.runs,         a.groups + b.groups,   a.competing + b.competing,
          a.censored + b.censored, a.entries + b.entries, a.exits + b.exits};
}

// Sums over the later runs of a stratum.
struct LaterCounts {
  int32_t at_risk = 0, groups = 0;
};

SURVEXT_INLINE LaterCounts operator+(LaterCounts a, LaterCounts b) {
  return {a.at_risk + b.at_risk, a.groups + b.groups};
}

// A scan of these multiplies.
struct Factor {
  double value = 1;
};

SURVEXT_INLINE Factor operator+(Factor a, Factor b) { return {a.value * b.value}; }

SURVEXT_INLINE LogScaledValue multiply(LogScaledValue x, double factor) {
  return {x.mantissa * factor, x.log_scale};
}

// Writes `retention`, and each event group's retained sum.
struct SumRetainedRows {
  FineGrayArgs args;
  RiskSets risk_sets;
  Retention retention;
  RunScratch scratch;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int32_t run_count = find_runs(executor);
    compute_run_factors(executor, run_count);
    if (is_present(args.outcomes.start)) find_later_groups_in_periods(executor, run_count);
    compute_weights(executor, run_count);
    gather_competing_hazards(executor);
    sum_by_next_group(executor);
    accumulate_over_groups(executor);
  }

  // Lists the runs and the competing rows, and returns the number of runs.
  template <class Executor>
  SURVEXT_INLINE int32_t find_runs(Executor& executor) const {
    const EndpointCounts total = executor.template scan<EndpointCounts>(
        risk_sets.endpoint_count,
        [risk_sets = risk_sets, is_competing = args.is_competing](int64_t position) {
          prefetch(is_competing + risk_sets.get_row_ahead(position));
          const uint32_t kind = risk_sets.get_kind(position);
          const int32_t competing = (kind == kCensored) & is_competing[risk_sets.get_row(position)];
          return EndpointCounts{risk_sets.flags[position] & kNewKey,
                                risk_sets.is_group_start(position),
                                competing,
                                (kind == kCensored) - competing,
                                kind == kEntry,
                                kind <= kCensored};
        },
        [risk_sets = risk_sets, scratch = scratch, competing_rows = retention.competing_rows](
            int64_t position, const EndpointCounts& prefix, const EndpointCounts& value) {
          const int32_t run_index = prefix.runs + value.runs - 1;
          if (value.runs) {
            const bool starts_stratum = risk_sets.flags[position] & kNewStratum;
            scratch.runs[run_index] = {
                prefix.censored,   prefix.entries, prefix.exits, starts_stratum,
                value.groups != 0, false,          false};
          }
          store_if(value.groups, scratch.group_runs + prefix.groups, run_index);
          store_if(value.competing, scratch.competing_runs + prefix.competing, run_index);
          store_if(value.competing, competing_rows + prefix.competing,
                   CompetingRow{static_cast<int32_t>(risk_sets.get_row(position)), prefix.groups});
        },
        /*cost=*/2);
    executor.parallel_for(1, [=](int64_t) {
      scratch.runs[total.runs] = {total.censored, total.entries, total.exits, true,
                                  false,          false,         false};
      retention.header->competing_count = total.competing;
      risk_sets.header->status =
          finalize_status(risk_sets.header->status | retention.header->status);
    });
    return total.runs;
  }

  template <class Executor>
  SURVEXT_INLINE void compute_run_factors(Executor& executor, int32_t run_count) const {
    Run* const runs = scratch.runs;
    segmented_exclusive_scan<LaterCounts>(
        executor, run_count,
        [=](int64_t i) {
          const Run &run = runs[run_count - 1 - i], &next = runs[run_count - i];
          const int32_t net_exits = (next.exits - run.exits) - (next.entries - run.entries);
          return Segmented<LaterCounts>{{net_exits, run.has_events}, next.starts_stratum};
        },
        [=, factors = scratch.run_weights](int64_t i, LaterCounts later, LaterCounts) {
          Run& run = runs[run_count - 1 - i];
          const Run& next = runs[run_count - i];
          const int32_t censored = next.censored - run.censored;
          const int32_t entries = next.entries - run.entries, remaining = later.at_risk - entries;
          factors[run_count - 1 - i] =
              static_cast<double>(max(later.at_risk, 1)) / max(remaining + censored, 1);
          const bool is_emptied_by_events = (remaining + censored <= 0) & (next.exits > run.exits);
          run.ends_period = is_emptied_by_events | next.starts_stratum;
          run.has_later_group = later.groups > 0;
        });
  }

  // Corrects has_later_group for strata with several periods, which need `start`.
  template <class Executor>
  SURVEXT_INLINE void find_later_groups_in_periods(Executor& executor, int32_t run_count) const {
    Run* const runs = scratch.runs;
    segmented_exclusive_scan<int32_t>(
        executor, run_count,
        [=](int64_t i) {
          const Run& run = runs[run_count - 1 - i];
          return Segmented<int32_t>{run.has_events, run.ends_period};
        },
        [=](int64_t i, int32_t later_group_count, int32_t) {
          runs[run_count - 1 - i].has_later_group = later_group_count > 0;
        });
  }

  template <class Executor>
  SURVEXT_INLINE void compute_weights(Executor& executor, int32_t run_count) const {
    segmented_exclusive_scan<Factor>(
        executor, run_count,
        [scratch = scratch](int64_t run_index) {
          return Segmented<Factor>{{scratch.run_weights[run_index]},
                                   run_index > 0 && scratch.runs[run_index - 1].ends_period};
        },
        [weights = scratch.run_weights](int64_t run_index, Factor prefix, Factor) {
          weights[run_index] = prefix.value;
        });
    executor.parallel_for(
        risk_sets.header->group_count, [scratch = scratch, retention = retention](int64_t index) {
          const int32_t run_index = scratch.group_runs[index];
          retention.group_weights[index] = scratch.run_weights[run_index];
          retention.is_last_in_period[index] = !scratch.runs[run_index].has_later_group;
        });
  }

  template <class Executor>
  SURVEXT_INLINE void gather_competing_hazards(Executor& executor) const {
    const int64_t count = retention.header->competing_count;
    const CompetingRow* const rows = retention.competing_rows;
    LogScaledValue* const hazards = retention.hazards;
    executor.parallel_for_exp(
        count,
        [=, log_hz = args.log_hz, scratch = scratch](int64_t index) {
          prefetch(log_hz, rows[min(index + kPrefetchDistance, count - 1)].row);
          const int32_t run_index = scratch.competing_runs[index];
          const double weight = scratch.run_weights[run_index];
          const bool is_retained = scratch.runs[run_index].has_later_group;
          const double value = select_or_zero(is_retained, read(log_hz, rows[index].row));
          hazards[index] = {select_or_zero(is_retained, 1 / weight), get_log_scale(value)};
          return value - hazards[index].log_scale;
        },
        [=](int64_t index, double mantissa) { hazards[index].mantissa *= mantissa; });
  }

  // Sets each group's retained sum to the sum of hazard / W(T) since the previous group.
  template <class Executor>
  SURVEXT_INLINE void sum_by_next_group(Executor& executor) const {
    const int64_t count = retention.header->competing_count;
    const CompetingRow* const rows = retention.competing_rows;
    LogScaledValue* const sums = static_cast<LogScaledValue*>(args.retained_sums);
    const LogScaledValue* const hazards = retention.hazards;
    executor.parallel_for(risk_sets.header->group_count, [=](int64_t index) { sums[index] = {}; });
    segmented_exclusive_scan<LogScaledValue>(
        executor, count,
        [=](int64_t index) {
          const bool is_first = index == 0 || rows[index - 1].next_group != rows[index].next_group;
          return Segmented<LogScaledValue>{hazards[index], is_first};
        },
        [=](int64_t index, LogScaledValue prefix, LogScaledValue value) {
          const int32_t next_group = rows[index].next_group;
          const bool is_last = index + 1 == count || rows[index + 1].next_group != next_group;
          store_if(is_last, sums + next_group, prefix + value);
        });
  }

  template <class Executor>
  SURVEXT_INLINE void accumulate_over_groups(Executor& executor) const {
    LogScaledValue* const sums = static_cast<LogScaledValue*>(args.retained_sums);
    segmented_exclusive_scan<LogScaledValue>(
        executor, risk_sets.header->group_count,
        [=, is_last_in_period = retention.is_last_in_period](int64_t index) {
          return Segmented<LogScaledValue>{sums[index], index > 0 && is_last_in_period[index - 1]};
        },
        [=, weights = retention.group_weights](int64_t index, LogScaledValue prefix,
                                               LogScaledValue value) {
          sums[index] = multiply(prefix + value, weights[index]);
        });
  }
};

struct RetainedGradientScratch {
  double* per_group;
  LogScaledValue* suffix_sums;  // Indexed by event group.

  RetainedGradientScratch(Arena& arena, int64_t row_count, Reduction reduction)
      : per_group(arena.allocate<double>(reduction == Reduction::none ? row_count : 0)),
        suffix_sums(arena.allocate<LogScaledValue>(row_count)) {}
};

struct AddRetainedGradient {
  FineGrayArgs args;
  RiskSets risk_sets;
  CoxState state;
  Retention retention;
  RetainedGradientScratch scratch;
  VectorView grad_output, grad;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    if (state.header->status & kInvalid) return;  // The gradient is already NaN.
    const TermGradient term_gradient(grad_output, args.reduction, state.header);
    const HazardGradient<LogScaledValue> gradient(executor, args, risk_sets, state, term_gradient,
                                                  scratch.per_group);
    const int64_t last = risk_sets.header->group_count - 1;
    LogScaledValue* const suffix_sums = scratch.suffix_sums;
    segmented_exclusive_scan<LogScaledValue>(
        executor, last + 1,
        [=, weights = retention.group_weights,
         is_last_in_period = retention.is_last_in_period](int64_t i) {
          return Segmented<LogScaledValue>{
              multiply(gradient.get_for_non_event(last - i), weights[last - i]),
              is_last_in_period[last - i]};
        },
        [=](int64_t i, LogScaledValue later_sum, LogScaledValue value) {
          suffix_sums[last - i] = later_sum + value;
        });
    const int64_t count = retention.header->competing_count;
    const CompetingRow* const rows = retention.competing_rows;
    executor.parallel_for(count, [=, hazards = retention.hazards, grad = grad](int64_t index) {
      prefetch(grad, rows[min(index + kPrefetchDistance, count - 1)].row);
      const CompetingRow competing = rows[index];
      const LogScaledValue hazard = hazards[index];
      if (hazard.mantissa == 0) return;
      const double sum = rescale_to(suffix_sums[competing.next_group], -hazard.log_scale);
      write(grad, competing.row, read(grad, competing.row) + hazard.mantissa * sum);
    });
  }
};

inline int64_t get_retention_bytes(int64_t row_count) {
  return get_workspace_bytes<Retention>(row_count);
}

template <class Device>
void run_classify_rows(const LaunchContext& context, const FineGrayArgs& args) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto retention = view_layout<Retention>(device, args.retention, row_count);
  device.run_stage(row_count, ClassifyRows{args, retention});
}

template <class Device>
void run_sum_retained_rows(const LaunchContext& context, const FineGrayArgs& args) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto retention = view_layout<Retention>(device, args.retention, row_count);
  const auto scratch = allocate_workspace<RunScratch>(device, row_count, risk_sets.endpoint_count);
  device.advise_huge_pages(args.retention, get_retention_bytes(row_count));
  device.run_stage(risk_sets.endpoint_count, SumRetainedRows{args, risk_sets, retention, scratch});
}

template <class Device>
void run_add_retained_gradient(const LaunchContext& context, const FineGrayArgs& args,
                               const VectorView& grad_output, const VectorView& grad) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  device.run_stage(
      row_count, AddRetainedGradient{
                     args, view_risk_sets(device, args.risk_sets, args.outcomes),
                     view_layout<CoxState>(device, args.state, row_count),
                     view_layout<Retention>(device, args.retention, row_count),
                     allocate_workspace<RetainedGradientScratch>(device, row_count, args.reduction),
                     grad_output, grad});
}

template <class Device>
constexpr FineGrayEntryPoints kFineGrayEntryPoints{get_retention_bytes, run_classify_rows<Device>,
                                                   run_sum_retained_rows<Device>,
                                                   run_add_retained_gradient<Device>};

}  // namespace survext::SURVEXT_TARGET
