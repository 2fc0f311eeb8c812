// Sorts encoded endpoints by stratum, then time, then events first; endpoints.h has the details.
//
// This is only the time sort: it knows nothing of event groups, and the time ranks use it too. The
// sort is stable, so its result is the same on every backend. An index into the sorted endpoints is
// called a position.
#pragma once

#include "risk_sets/endpoints.h"

namespace survext::SURVEXT_TARGET {

// How the endpoint at a position differs from the one before it. Position 0 has the first three.
enum EndpointFlag : uint8_t {
  kNewKey = 1,          // in stratum, in time, or in being an event
  kNewStratum = 2,      // in stratum
  kNewTime = 4,         // in stratum or in time
  kFirstInStratum = 8,  // Set by the event grouping, where a stratum's first event group begins.
};

// Writes `endpoints` and `flags`, both indexed by position. Overwrites all of `scratch` but its
// `time_codes`.
template <class Executor>
SURVEXT_INLINE void sort_endpoints(Executor& executor, const Outcomes& outcomes, const SortKey& key,
                                   const SortScratch& scratch, uint32_t* endpoints,
                                   uint8_t* flags) {
  const int64_t count = scratch.keys.size;

  // Each uint64 holds an endpoint and, above it, a window of its key. Most keys fit in one window.
  // A longer key takes one stable sort for each window, from the lowest to the highest.
  const int endpoint_bit_count = bit_width(outcomes.row_count) + 2;
  const int max_window_size = 64 - endpoint_bit_count;
  const uint64_t endpoint_mask = (uint64_t{1} << endpoint_bit_count) - 1;
  uint64_t* keys = scratch.keys;
  const auto get_other_buffer = [&](const uint64_t* buffer) {
    return buffer == scratch.keys.data ? scratch.alternate_buffer.data : scratch.keys.data;
  };
  const auto get_endpoint_ahead = [=](const uint64_t* buffer, int64_t position) {
    return buffer[min(position + kPrefetchDistance, count - 1)] & endpoint_mask;
  };
  // The first window is the short one, so that the last one separates most adjacent endpoints.
  int low_bit = 0, window_size = (key.get_bit_count() - 1) % max_window_size + 1;
  for (;; low_bit += window_size, window_size = max_window_size) {
    // Later windows read ahead in `keys` to prefetch, so they cannot be written in place.
    uint64_t* const unsorted = low_bit == 0 ? keys : get_other_buffer(keys);
    if (Executor::kHasFastPaths && low_bit == 0 &&
        key.get_bit_count() == key.get_time_bit_count()) {
      // The same as the loop below when there is one stratum, but it vectorizes.
      executor.parallel_for(count, [=, time_codes = scratch.time_codes.data](int64_t i) {
        unsorted[i] |= key.to_time_field(time_codes[i]) << endpoint_bit_count;
      });
    } else {
      executor.parallel_for(count, [=](int64_t i) {
        if (low_bit > 0) key.prefetch_key(get_endpoint_ahead(keys, i));
        const uint32_t endpoint = keys[i] & endpoint_mask;
        unsorted[i] = key.get_window(endpoint, low_bit) << endpoint_bit_count | endpoint;
      });
    }
    keys =
        executor.sort(unsorted, get_other_buffer(unsorted), count, endpoint_bit_count, window_size);
    if (low_bit + window_size == key.get_bit_count()) break;
  }

  const auto write_result = [&](auto compare) {
    executor.parallel_for(count, [=](int64_t position) {
      endpoints[position] = keys[position] & endpoint_mask;
      flags[position] = position == 0 ? kNewKey | kNewTime | kNewStratum
                                      : compare(position, keys[position - 1], keys[position]);
    });
  };
  const int time_bit_count = key.get_time_bit_count();
  if (low_bit == 0) {
    write_result([=](int64_t, uint64_t previous, uint64_t current) {
      const uint64_t changed_bits = (previous ^ current) >> endpoint_bit_count;
      return (changed_bits != 0) * kNewKey | (changed_bits > 1) * kNewTime |
             (changed_bits >> time_bit_count != 0) * kNewStratum;
    });
    return;
  }
  // `keys` has only the last window. Where that does not decide the flags, the keys are recomputed.
  write_result([=](int64_t position, uint64_t previous, uint64_t current) {
    const int64_t ahead = min(position + kPrefetchDistance, count - 1);
    if ((keys[ahead] ^ keys[ahead - 1]) <= endpoint_mask) {
      key.prefetch_key(get_endpoint_ahead(keys, position));
    }
    const uint64_t changed_window_bits = (previous ^ current) >> endpoint_bit_count;
    if (changed_window_bits != 0 && low_bit <= time_bit_count) {
      return kNewKey | kNewTime |
             (changed_window_bits >> (time_bit_count - low_bit) != 0) * kNewStratum;
    }
    const uint32_t a = previous & endpoint_mask, b = current & endpoint_mask;
    const bool is_new_stratum = key.get_stratum_field(a) != key.get_stratum_field(b);
    const uint64_t changed_bits =
        (key.get_time_field(a) ^ key.get_time_field(b)) | uint64_t{is_new_stratum} << 1;
    return (changed_bits != 0) * kNewKey | (changed_bits > 1) * kNewTime |
           is_new_stratum * kNewStratum;
  });
}

}  // namespace survext::SURVEXT_TARGET
