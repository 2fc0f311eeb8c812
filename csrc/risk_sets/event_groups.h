// Builds the event groups and the rows' spans from sorted endpoints, in one scan.
//
// An event group is the events of one stratum at one time. The scan counts the groups that have
// begun before each endpoint, and twice that count is the endpoint's slot (see risk_sets.h).
#pragma once

#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

struct EventCounts {
  int32_t events = 0, groups = 0;
  int32_t groups_in_stratum = 0;  // Restarts from 0 at each stratum.
  int32_t has_new_stratum = 0;
};

SURVEXT_INLINE EventCounts operator+(const EventCounts& a, const EventCounts& b) {
  return {a.events + b.events, a.groups + b.groups,
          (a.groups_in_stratum & (b.has_new_stratum - 1)) + b.groups_in_stratum,
          a.has_new_stratum | b.has_new_stratum};
}

struct EndpointIndex {
  int32_t position, slot;
};

// Reads `endpoints` and `flags`, and writes the rest of `risk_sets`. kCanHaveStrata may be false
// only if there are no strata, and kFirstInStratum is then never set. `scratch` has one element for
// each endpoint.
template <bool kHasStart, bool kCanHaveStrata, class Executor>
SURVEXT_INLINE void build_event_groups(Executor& executor, const RiskSets risk_sets,
                                       Span<uint64_t> scratch, int64_t status) {
  // With `start`: each row's entry at 2 * row and its exit at 2 * row + 1, in one cache line.
  EndpointIndex* const indices =
      scratch.reuse_as<EndpointIndex>(kHasStart ? risk_sets.endpoint_count : 0);
  const EventCounts total = executor.template scan<EventCounts>(
      risk_sets.endpoint_count,
      [=](int64_t position) {
        const int32_t is_event = risk_sets.get_kind(position) == kEvent;
        const int32_t is_group_start = risk_sets.is_group_start<kHasStart>(position);
        if (!kCanHaveStrata) return EventCounts{is_event, is_group_start};
        return EventCounts{is_event, is_group_start, is_group_start,
                           (risk_sets.flags[position] & kNewStratum) != 0};
      },
      [=](int64_t position, EventCounts prefix, EventCounts value) {
        const EventCounts inclusive = prefix + value;
        const int32_t row = risk_sets.get_row(position);
        const uint32_t kind = risk_sets.get_kind(position);
        // An event's own group, and for another endpoint the next group.
        const int32_t group_index = inclusive.groups - value.events;
        const int32_t slot = 2 * group_index + value.events;
        if (kHasStart) prefetch_to_write(indices + 2 * risk_sets.get_row_ahead(position));
        else prefetch_to_write(risk_sets.spans + risk_sets.get_row_ahead(position));
        store_if(value.events, risk_sets.events + prefix.events, Event{row, group_index});
        store_if(value.groups, risk_sets.groups + group_index,
                 EventGroup{prefix.events, static_cast<int32_t>(position)});
        if (kCanHaveStrata && (value.groups & (inclusive.groups_in_stratum == 1))) {
          risk_sets.flags[position] |= kFirstInStratum;
        }
        if (kind == kMasked) {
          if (!kHasStart) risk_sets.spans[row] = {0, 0};
        } else if (kHasStart) {
          indices[2 * int64_t{row} + (kind != kEntry)] = {static_cast<int32_t>(position), slot};
        } else {
          const int32_t stratum_slot = 2 * (inclusive.groups - inclusive.groups_in_stratum);
          risk_sets.spans[row] = {kCanHaveStrata ? stratum_slot : 0, slot};
        }
      },
      /*cost=*/4);
  if (kHasStart) {
    executor.parallel_for(risk_sets.endpoint_count, [=](int64_t position) {
      const int64_t row = risk_sets.get_row(position);
      const uint32_t kind = risk_sets.get_kind(position);
      prefetch(indices + 2 * risk_sets.get_row_ahead(position));
      if (kind == kMasked) indices[2 * row].slot = indices[2 * row + 1].slot = 0;
      risk_sets.paired_positions[position] =
          kind == kMasked ? position : indices[2 * row + (kind == kEntry)].position;
    });
    executor.parallel_for(risk_sets.endpoint_count / 2, [=](int64_t row) {
      risk_sets.spans[row] = {indices[2 * row].slot, indices[2 * row + 1].slot};
    });
  }
  executor.parallel_for(
      1, [=](int64_t) { risk_sets.write_counts(status, total.events, total.groups); });
}

// Calls the build_event_groups that suits `outcomes`.
template <class Executor>
SURVEXT_INLINE void group_sorted_events(Executor& executor, const Outcomes& outcomes,
                                        const RiskSets& risk_sets, Span<uint64_t> scratch,
                                        int64_t status) {
  if (is_present(outcomes.start)) {
    return build_event_groups<true, true>(executor, risk_sets, scratch, status);
  }
  if constexpr (Executor::kHasFastPaths) {
    if (!is_present(outcomes.strata)) {
      return build_event_groups<false, false>(executor, risk_sets, scratch, status);
    }
  }
  build_event_groups<false, true>(executor, risk_sets, scratch, status);
}

}  // namespace survext::SURVEXT_TARGET
