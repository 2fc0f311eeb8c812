// Builds the risk sets of C competing causes from one sort.
//
// The pooled risk sets have the events of every cause. A cause's event groups are a subsequence of
// theirs, so its risk sets follow in O(n): the other events become censorings and move behind its
// own, and the slots are renumbered. kNewKey remains that of the pooled risk sets.
#pragma once

#include "risk_sets/event_groups.h"

namespace survext::SURVEXT_TARGET {

// Returns the row's cause, 0 if it is censored, or -1 unless the code is an integer in range.
SURVEXT_INLINE int32_t read_cause(const VectorView& codes, int64_t row, int32_t max_cause) {
  if (is_integer(codes.dtype)) {
    const int64_t code = read_integer(codes, row);
    return (code >= 0) & (code <= max_cause) ? code : -1;
  }
  const double code = read(codes, row);
  return (code >= 0) & (code <= max_cause) & (code == rint(code)) ? static_cast<int32_t>(code) : -1;
}

struct PooledCauses {
  RiskSets risk_sets;
  int64_t* status;  // kInvalidCause or 0. A row with an invalid code is treated as censored.
  uint8_t* is_event;
  int32_t* row_causes;
  int32_t* event_causes;  // Indexed by pooled event.

  PooledCauses(Arena& arena, int64_t row_count, bool has_start)
      : risk_sets(arena, row_count, has_start),
        status(arena.allocate<int64_t>(1)),
        is_event(arena.allocate<uint8_t>(row_count)),
        row_causes(arena.allocate<int32_t>(row_count)),
        event_causes(arena.allocate<int32_t>(row_count)) {}
};

// Precedes the sort.
struct ReadRowCauses {
  Outcomes outcomes;
  int32_t cause_count;
  PooledCauses pooled;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const StatusUnion status = executor.template reduce<StatusUnion>(
        outcomes.row_count,
        [outcomes = outcomes, cause_count = cause_count, pooled = pooled](int64_t row) {
          const int32_t cause = read_cause(outcomes.event, row, cause_count);
          pooled.is_event[row] = cause > 0;
          pooled.row_causes[row] = cause;
          return StatusUnion{flag_if(cause < 0 && read_weight(outcomes, row) != 0, kInvalidCause)};
        });
    executor.parallel_for(1, [=, output = pooled.status](int64_t) { *output = status.bits; });
  }
};

// Follows the sort.
struct GatherEventCauses {
  PooledCauses pooled;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int64_t event_count = pooled.risk_sets.header->event_count;
    executor.parallel_for(event_count, [=, pooled = pooled](int64_t index) {
      prefetch(pooled.row_causes + pooled.risk_sets.get_event_row_ahead(index, event_count));
      pooled.event_causes[index] = pooled.row_causes[pooled.risk_sets.events[index].row];
    });
  }
};

// For one cause: the number of its events before each pooled event, and of its event groups before
// each pooled group. Both arrays end with the total.
struct CauseCounts {
  int32_t* event_prefix_counts;
  int32_t* groups_before;

  SURVEXT_HOST_DEVICE CauseCounts(Arena& arena, int64_t row_count)
      : event_prefix_counts(arena.allocate<int32_t>(row_count + 1)),
        groups_before(arena.allocate<int32_t>(row_count + 1)) {}
};

struct SelectCause {
  PooledCauses pooled;
  CauseCounts counts;
  RiskSets output;
  int64_t row_count;
  int32_t cause;
  bool has_strata;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const RiskSets::Header* const header = pooled.risk_sets.header;
    copy_endpoints(executor);
    if (header->group_count == header->event_count) {
      select_groups</*kIsUntied=*/true>(executor);
    } else {
      count_events(executor);
      select_groups</*kIsUntied=*/false>(executor);
      reorder_tied_events(executor);
    }
    renumber_slots(executor);
  }

  SURVEXT_INLINE bool has_start() const { return output.endpoint_count > row_count; }

  // Copies every event as a censoring.
  template <class Executor>
  SURVEXT_INLINE void copy_endpoints(Executor& executor) const {
    const auto copy = [&](auto* source, auto* destination, auto convert) {
      executor.parallel_for(output.endpoint_count,
                            [=](int64_t i) { destination[i] = convert(source[i]); });
    };
    const RiskSets& source = pooled.risk_sets;
    copy(source.endpoints, output.endpoints, [](uint32_t endpoint) {
      return endpoint | (get_endpoint_kind(endpoint) == kEvent) * kCensored;
    });
    copy(source.flags, output.flags, [](uint8_t flags) { return flags & ~kFirstInStratum; });
    if (has_start())
      copy(source.paired_positions, output.paired_positions, [](int32_t other) { return other; });
  }

  template <class Executor>
  SURVEXT_INLINE void count_events(Executor& executor) const {
    const int64_t event_count = pooled.risk_sets.header->event_count;
    executor.template scan<int32_t>(
        event_count + 1,
        [=, causes = pooled.event_causes, cause = cause](int64_t index) {
          return index < event_count && causes[index] == cause;
        },
        [event_prefix_counts = counts.event_prefix_counts](int64_t index, int32_t prefix, int32_t) {
          event_prefix_counts[index] = prefix;
        });
  }

  // Writes the header, the groups and `groups_before`. If kIsUntied, it also writes the events.
  template <bool kIsUntied, class Executor>
  SURVEXT_INLINE void select_groups(Executor& executor) const {
    const int64_t group_count = pooled.risk_sets.header->group_count;
    const EventCounts total = executor.template scan<EventCounts>(
        group_count,
        [source = pooled.risk_sets, causes = pooled.event_causes, cause = cause,
         event_prefix_counts = counts.event_prefix_counts,
         has_strata = has_strata](int64_t group_index) {
          const int32_t size =
              kIsUntied ? causes[group_index] == cause
                        : event_prefix_counts[source.groups[group_index + 1].first_event] -
                              event_prefix_counts[source.groups[group_index].first_event];
          return EventCounts{size, size > 0, size > 0,
                             has_strata && source.is_first_in_stratum(group_index)};
        },
        [source = pooled.risk_sets, output = output, groups_before = counts.groups_before](
            int64_t group_index, EventCounts prefix, EventCounts value) {
          const int32_t position = source.groups[group_index].position;
          groups_before[group_index] = prefix.groups;
          store_if(value.groups, output.groups + prefix.groups,
                   EventGroup{prefix.events, position});
          if (value.groups & ((prefix + value).groups_in_stratum == 1)) {
            output.flags[position] |= kFirstInStratum;
          }
          if (!kIsUntied) return;
          const int32_t row = source.events[group_index].row;
          store_if(value.events, output.events + prefix.events, Event{row, prefix.groups});
          output.endpoints[position] = uint32_t(row) << 2 | (kCensored - value.events);
        },
        /*cost=*/4);
    executor.parallel_for(1, [=](int64_t) {
      counts.groups_before[group_count] = total.groups;
      const int64_t status = finalize_status(pooled.risk_sets.header->status | *pooled.status);
      output.write_counts(status, total.events, total.groups);
    });
  }

  // Moves the cause's events to the front of each pooled group, in a stable order.
  template <class Executor>
  SURVEXT_INLINE void reorder_tied_events(Executor& executor) const {
    executor.parallel_for(
        pooled.risk_sets.header->event_count,
        [source = pooled.risk_sets, output = output, counts = counts,
         has_start = has_start()](int64_t index) {
          const Event event = source.events[index];
          const EventGroup group = source.groups[event.group_index];
          const int32_t end = source.groups[event.group_index + 1].first_event;
          const int32_t prefix = counts.event_prefix_counts[index];
          const int32_t is_event = counts.event_prefix_counts[index + 1] - prefix;
          const int32_t old_position = group.position + (index - group.first_event);
          const int32_t as_event =
              group.position + (prefix - counts.event_prefix_counts[group.first_event]);
          const int32_t as_censoring = old_position + (counts.event_prefix_counts[end] - prefix);
          const int32_t position = as_censoring + is_event * (as_event - as_censoring);
          output.endpoints[position] = uint32_t(event.row) << 2 | (kCensored - is_event);
          store_if(is_event, output.events + prefix,
                   Event{event.row, counts.groups_before[event.group_index]});
          if (!has_start) return;
          output.paired_positions[position] = source.paired_positions[old_position];
          output.paired_positions[source.paired_positions[old_position]] = position;
        });
  }

  template <class Executor>
  SURVEXT_INLINE void renumber_slots(Executor& executor) const {
    executor.parallel_for(
        row_count, [spans = pooled.risk_sets.spans, causes = pooled.row_causes,
                    groups_before = counts.groups_before, cause = cause, output = output.spans,
                    last_row = row_count - 1](int64_t row) {
          const RiskSpan ahead = spans[min(row + kPrefetchDistance, last_row)];
          prefetch(groups_before + (ahead.entry_slot >> 1));
          prefetch(groups_before + (ahead.exit_slot >> 1));
          const RiskSpan span = spans[row];
          const int32_t is_event = span.is_event() & (causes[row] == cause);
          output[row] = {2 * groups_before[span.entry_slot >> 1],
                         2 * groups_before[(span.exit_slot + 1) >> 1] - is_event};
        });
  }
};

struct SelectEachCause {
  using Stage = SelectCause;
  PooledCauses pooled;
  OutcomeColumns outcomes;
  BlockArray risk_sets, scratch;

  SURVEXT_INLINE Stage get_stage(int64_t column, int worker) const {
    return {pooled,
            view_layout_at<CauseCounts>(scratch, worker, outcomes.row_count),
            view_risk_sets_at(risk_sets, column, outcomes),
            outcomes.row_count,
            static_cast<int32_t>(column + 1),
            is_present(outcomes.strata)};
  }
};

}  // namespace survext::SURVEXT_TARGET
