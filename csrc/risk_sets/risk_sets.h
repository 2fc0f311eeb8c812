// The layout of the risk sets, which every Cox form and the concordance read. It takes O(n) memory.
// The layout may change between versions: a pickle of survext.RiskSets holds only the labels.
//
// A position is an index into the rows' entries and exits, sorted by stratum and then by time. An
// event group is the events of one stratum at one time, even if there is only one. Event groups and
// events are numbered in order of position.
//
// Slots put the rows and the event groups on one axis. Event group g has the slot 2g + 1, and the
// even slots lie between the groups. A row is at risk for the groups whose slots are in
// (entry_slot, exit_slot]. So exit_slot is odd if and only if the row is an event, of group
// exit_slot / 2, and the row outlives the groups from entry_slot / 2 until exit_slot / 2.
#pragma once

#include "core/batch.h"
#include "risk_sets/endpoint_sort.h"

namespace survext::SURVEXT_TARGET {

// A masked row has {0, 0}.
struct RiskSpan {
  int32_t entry_slot, exit_slot;

  // True for a row that is in no risk set. Its log hazards are ignored, and may be NaN.
  SURVEXT_INLINE bool is_empty() const { return exit_slot == entry_slot; }
  SURVEXT_INLINE int32_t is_event() const { return exit_slot & 1; }
};

struct Event {
  int32_t row, group_index;
};

// A group's events have consecutive event indices and consecutive positions, in row order.
struct EventGroup {
  int32_t first_event, position;
};

struct RiskSets {
  struct Header {
    int64_t status, event_count, group_count;
  };

  int64_t endpoint_count;
  Header* header;
  uint32_t* endpoints;  // Indexed by position: row * 4 + EndpointKind.
  uint8_t* flags;       // Indexed by position: EndpointFlag bits.
  // Indexed by position, only with `start`: the position of the row's other endpoint. A masked
  // endpoint is paired with itself.
  int32_t* paired_positions;
  RiskSpan* spans;  // Indexed by row.
  Event* events;
  EventGroup* groups;  // Ends with a sentinel.

  SURVEXT_HOST_DEVICE RiskSets(Arena& arena, int64_t row_count, bool has_start)
      : endpoint_count(get_endpoint_count(row_count, has_start)),
        header(arena.allocate<Header>(1)),
        endpoints(arena.allocate<uint32_t>(endpoint_count)),
        flags(arena.allocate<uint8_t>(endpoint_count)),
        paired_positions(arena.allocate<int32_t>(has_start ? endpoint_count : 0)),
        spans(arena.allocate<RiskSpan>(row_count)),
        events(arena.allocate<Event>(row_count)),
        groups(arena.allocate<EventGroup>(row_count + 1)) {}

  // Writes the header and the sentinel.
  SURVEXT_INLINE void write_counts(int64_t status, int32_t event_count, int32_t group_count) const {
    *header = {status, event_count, group_count};
    groups[group_count] = {event_count, static_cast<int32_t>(endpoint_count)};
  }

  SURVEXT_INLINE int64_t get_row(int64_t position) const {
    return get_endpoint_row(endpoints[position]);
  }

  SURVEXT_INLINE uint32_t get_kind(int64_t position) const {
    return get_endpoint_kind(endpoints[position]);
  }

  SURVEXT_INLINE int32_t get_group_size(int64_t group_index) const {
    return groups[group_index + 1].first_event - groups[group_index].first_event;
  }

  SURVEXT_INLINE int32_t get_last_event(int64_t group_index) const {
    return groups[group_index + 1].first_event - 1;
  }

  SURVEXT_INLINE int32_t get_first_row(int64_t group_index) const {
    return events[groups[group_index].first_event].row;
  }

  // Meaningful only if the outcomes have strata.
  SURVEXT_INLINE bool is_first_in_stratum(int64_t group_index) const {
    return flags[groups[group_index].position] & kFirstInStratum;
  }

  // An entry before time 0 has the key of an event at 0, so with `start`, kNewKey is not enough.
  template <bool kHasStart = true>
  SURVEXT_INLINE bool is_group_start(int64_t position) const {
    bool is_new = flags[position] & kNewKey;
    if (kHasStart && position > 0) is_new |= get_kind(position - 1) != kEvent;
    return (get_kind(position) == kEvent) & is_new;
  }

  // Whether a stratum ends just before `position`, which may be endpoint_count.
  SURVEXT_INLINE bool is_stratum_boundary(int64_t position) const {
    return position == endpoint_count || (flags[position] & kNewStratum);
  }

  // The rows to prefetch in a loop over the positions, and in a loop over the events.
  SURVEXT_INLINE int64_t get_row_ahead(int64_t position) const {
    return get_row(min(position + kPrefetchDistance, endpoint_count - 1));
  }

  SURVEXT_INLINE int64_t get_event_row_ahead(int64_t event_index, int64_t event_count) const {
    return events[min(event_index + kPrefetchDistance, event_count - 1)].row;
  }
};

inline RiskSets view_risk_sets(const PoisonScope& device, void* memory, const Outcomes& outcomes) {
  return view_layout<RiskSets>(device, memory, outcomes.row_count, is_present(outcomes.start));
}

SURVEXT_INLINE RiskSets view_risk_sets_at(const BlockArray& blocks, int64_t column,
                                          const OutcomeColumns& outcomes) {
  return view_layout_at<RiskSets>(blocks, column, outcomes.row_count, is_present(outcomes.start));
}

}  // namespace survext::SURVEXT_TARGET
