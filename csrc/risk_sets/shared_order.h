// Builds the risk sets of several outcomes that share `time`, `start` and `strata`, from one sort.
//
// The sort treats every row as censored, and ignores the weights. A run is the endpoints with equal
// keys in that order. Each outcome then moves its own events to the front of their run, in O(n).
// The result is that of the outcome's own sort, except that a row which only this outcome masks
// stays at its time.
#pragma once

#include "risk_sets/event_groups.h"

namespace survext::SURVEXT_TARGET {

struct SharedOrder {
  uint32_t* endpoints;  // Indexed by position, as are `flags` and `run_indices`.
  uint8_t* flags;
  int32_t* run_indices;
  int32_t* run_begins;  // The first position of each run, and then the endpoint count.
  uint8_t* censored_code;

  SharedOrder() = default;
  SharedOrder(Arena& arena, int64_t endpoint_count)
      : endpoints(arena.allocate<uint32_t>(endpoint_count)),
        flags(arena.allocate<uint8_t>(endpoint_count)),
        run_indices(arena.allocate<int32_t>(endpoint_count)),
        run_begins(arena.allocate<int32_t>(endpoint_count + 1)),
        censored_code(arena.allocate<uint8_t>(1)) {}
};

// Invalid rows are masked here, and reported by each outcome in which their weight is not 0.
class SortSharedTimes {
 public:
  SortSharedTimes(const Outcomes& outcomes, const SharedOrder& order, const SortScratch& scratch)
      : outcomes_(outcomes), order_(order), scratch_(scratch) {
    outcomes_.event = {order.censored_code, 0, Dtype::uint8};
    outcomes_.weight = {};
  }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const SharedOrder order = order_;
    const int64_t endpoint_count = scratch_.keys.size;
    executor.parallel_for(1, [=](int64_t) { *order.censored_code = 0; });
    const CodeRange range =
        encode_endpoints</*kAllowsStartAndWeight=*/true>(executor, outcomes_, scratch_);
    const SortKey key(range, outcomes_, scratch_.time_codes);
    sort_endpoints(executor, outcomes_, key, scratch_, order.endpoints, order.flags);
    const int32_t run_count = executor.template scan<int32_t>(
        endpoint_count, [=](int64_t position) { return (order.flags[position] & kNewKey) != 0; },
        [=](int64_t position, int32_t earlier_run_count, int32_t is_run_begin) {
          order.run_indices[position] = earlier_run_count + is_run_begin - 1;
          store_if(is_run_begin, order.run_begins + earlier_run_count,
                   static_cast<int32_t>(position));
        });
    executor.parallel_for(1, [=](int64_t) { order.run_begins[run_count] = endpoint_count; });
  }

 private:
  Outcomes outcomes_;
  SharedOrder order_;
  SortScratch scratch_;
};

struct BuildFromSharedOrder {
  Outcomes outcomes;
  RiskSets risk_sets;
  SortScratch scratch;
  SharedOrder order;

  // An endpoint of this outcome, and the number of events before it in the shared order.
  struct CountedEndpoint {
    uint32_t endpoint;
    int32_t earlier_event_count;
  };

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int64_t status =
        encode_endpoints</*kAllowsStartAndWeight=*/true>(executor, outcomes, scratch).status;
    const int64_t endpoint_count = risk_sets.endpoint_count;
    const auto get_endpoint = [endpoints = order.endpoints, keys = scratch.keys.data,
                               first_exit = endpoint_count - outcomes.row_count](int64_t position) {
      const bool is_entry = get_endpoint_kind(endpoints[position]) == kEntry;
      const int64_t index = get_endpoint_row(endpoints[position]) + (is_entry ? 0 : first_exit);
      return static_cast<uint32_t>(keys[index]);
    };
    const int64_t last = endpoint_count - 1;
    if (last < 0 || order.run_indices[last] == last) {  // No endpoints are tied.
      executor.parallel_for(
          endpoint_count, [=, shared_flags = order.flags, risk_sets = risk_sets](int64_t position) {
            risk_sets.endpoints[position] = get_endpoint(position);
            risk_sets.flags[position] = shared_flags[position];
          });
    } else {
      move_events_first(executor, get_endpoint);
    }
    group_sorted_events(executor, outcomes, risk_sets, scratch.time_codes, status);
  }

  // Writes the `endpoints` and `flags` of `risk_sets`, with the events first in each run.
  template <class Executor, class GetEndpoint>
  SURVEXT_INLINE void move_events_first(Executor& executor, GetEndpoint get_endpoint) const {
    const int64_t endpoint_count = risk_sets.endpoint_count;
    CountedEndpoint* const counted =
        scratch.alternate_buffer.reuse_as<CountedEndpoint>(endpoint_count);
    executor.parallel_for(endpoint_count, [=](int64_t position) {
      counted[position].endpoint = get_endpoint(position);
    });
    const int32_t event_count = executor.template scan<int32_t>(
        endpoint_count,
        [=](int64_t position) { return get_endpoint_kind(counted[position].endpoint) == kEvent; },
        [=](int64_t position, int32_t prefix, int32_t) {
          counted[position].earlier_event_count = prefix;
        });
    executor.parallel_for(endpoint_count, [=, order = order, endpoints = risk_sets.endpoints,
                                           flags = risk_sets.flags](int64_t position) {
      const int32_t run_index = order.run_indices[position];
      const int32_t begin = order.run_begins[run_index], end = order.run_begins[run_index + 1];
      const int32_t count_at_begin = counted[begin].earlier_event_count;
      const int32_t count_at_end =
          end == endpoint_count ? event_count : counted[end].earlier_event_count;
      const CountedEndpoint current = counted[position];
      // An event moves before the earlier non-events, and a non-event after the later events.
      const int32_t as_event = begin + (current.earlier_event_count - count_at_begin);
      const int32_t as_non_event = position + (count_at_end - current.earlier_event_count);
      const int32_t is_event = get_endpoint_kind(current.endpoint) == kEvent;
      endpoints[as_non_event + is_event * (as_event - as_non_event)] = current.endpoint;
      const bool is_first_non_event = position - begin == count_at_end - count_at_begin;
      flags[position] = order.flags[position] | is_first_non_event * kNewKey;
    });
  }
};

}  // namespace survext::SURVEXT_TARGET
