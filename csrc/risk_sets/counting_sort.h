// The fast path kCountingSort: builds the risk sets when there are few possible sort keys, as with
// times in whole days. CPU only.
//
// A histogram of the keys determines every flag and event group. One pass over the rows then writes
// each endpoint at its position and looks up the row's span. The endpoints, events, groups and
// spans are those that sort_endpoints and build_event_groups give.
#pragma once

#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

// One count for each key, and two cache lines that separate the histograms of different threads.
SURVEXT_INLINE int64_t get_histogram_stride(const SortKey& key) {
  return (int64_t{1} << key.get_bit_count()) + 32;
}

// With two endpoints for each count, the tables below fit in the SortScratch.
SURVEXT_INLINE bool has_few_keys(const SortKey& key, int64_t endpoint_count) {
  return key.get_bit_count() < 31 && 2 * get_histogram_stride(key) < endpoint_count;
}

struct KeyCounts {
  int32_t endpoints = 0, events = 0, groups = 0;
};

SURVEXT_INLINE KeyCounts operator+(const KeyCounts& a, const KeyCounts& b) {
  return {a.endpoints + b.endpoints, a.events + b.events, a.groups + b.groups};
}

// The encoded endpoints are divided into equal chunks, each with its own histogram. With `start`,
// the first half of the chunks hold the entries and the second half the exits.
struct KeyHistograms {
  int32_t* counts;  // [chunk][key]
  int64_t stride, chunk_count, first_exit_chunk;

  SURVEXT_INLINE int32_t* get_histogram(int64_t chunk) const { return counts + chunk * stride; }

  // An exit with an even key is an event. An entry with an even key is before time 0.
  SURVEXT_INLINE KeyCounts sum_counts(int64_t key) const {
    int32_t entry_count = 0, exit_count = 0;
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      (chunk < first_exit_chunk ? entry_count : exit_count) += get_histogram(chunk)[key];
    }
    const int32_t event_count = key & 1 ? 0 : exit_count;
    return {entry_count + exit_count, event_count, event_count > 0};
  }

  // Replaces each chunk's count of `key` by the position of its first endpoint with that key.
  SURVEXT_INLINE void convert_to_positions(int64_t key, int32_t position) const {
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      const int32_t count = get_histogram(chunk)[key];
      get_histogram(chunk)[key] = position;
      position += count;
    }
  }
};

// Requires has_few_keys. Overwrites all of `scratch`.
template <bool kHasStart, class Executor>
SURVEXT_INLINE void build_by_counting_sort(Executor& executor, const SortKey& sort_key,
                                           const SortScratch& scratch, const RiskSets& risk_sets,
                                           int64_t status) {
  constexpr int kEndpointsPerRow = 1 + kHasStart;
  const int64_t endpoint_count = risk_sets.endpoint_count;
  const int64_t row_count = endpoint_count / kEndpointsPerRow;
  const int64_t key_count = int64_t{1} << sort_key.get_bit_count();
  const int time_bit_count = sort_key.get_time_bit_count();
  const int64_t stride = get_histogram_stride(sort_key);
  const int64_t partition_count =  // Limited by the capacity of `alternate_buffer`.
      min<int64_t>(executor.get_partition_count(endpoint_count), 2 * row_count / stride);
  const int64_t chunk_count = kEndpointsPerRow * partition_count;
  const int64_t chunk_size = row_count / partition_count;
  const KeyHistograms histograms{scratch.alternate_buffer.reuse_as<int32_t>(chunk_count * stride),
                                 stride, chunk_count, kHasStart * partition_count};

  // Counts the keys, and stores each in the upper 32 bits, above its endpoint.
  uint64_t* const keys = scratch.keys;
  const uint64_t* const time_codes = scratch.time_codes;
  executor.parallel_for(chunk_count, chunk_size, [=](int64_t chunk) {
    int32_t* const counts = histograms.get_histogram(chunk);
    memset(counts, 0, key_count * sizeof(int32_t));
    const Range range = get_partition_range(endpoint_count, chunk, chunk_count);
    for (int64_t i = range.begin; i < range.end; ++i) {
      // get_window(keys[i], 0) without its lookup of the time code, which slows the loss by 4%.
      const uint64_t key = sort_key.to_time_field(time_codes[i]) |
                           sort_key.get_stratum_field(keys[i]) << time_bit_count;
      keys[i] |= key << 32;
      ++counts[key];
    }
  });

  // prefixes[key] counts what has a lower key. This scan also writes the groups.
  KeyCounts* const prefixes = scratch.time_codes.reuse_as<KeyCounts>(key_count + 1);
  const KeyCounts total = executor.template scan<KeyCounts>(
      key_count, [=](int64_t key) { return histograms.sum_counts(key); },
      [=](int64_t key, KeyCounts prefix, KeyCounts value) {
        prefixes[key] = prefix;
        if (value.endpoints == 0) return;
        histograms.convert_to_positions(key, prefix.endpoints);
        const int32_t first_event_position = prefix.endpoints + value.endpoints - value.events;
        if (value.groups) risk_sets.groups[prefix.groups] = {prefix.events, first_event_position};
      });
  prefixes[key_count] = total;
  risk_sets.write_counts(status, total.events, total.groups);

  const auto get_stratum_prefix = [=](int64_t key) {
    return prefixes[key >> time_bit_count << time_bit_count];
  };
  memset(risk_sets.flags, 0, endpoint_count);
  executor.parallel_for(key_count, [=](int64_t key) {
    const KeyCounts prefix = prefixes[key], next_prefix = prefixes[key + 1];
    const int32_t position = prefix.endpoints;
    if (next_prefix.endpoints == position) return;
    risk_sets.flags[position] = kNewKey | (prefixes[key & ~1].endpoints == position) * kNewTime |
                                (get_stratum_prefix(key).endpoints == position) * kNewStratum;
    if (next_prefix.groups > prefix.groups && prefix.groups == get_stratum_prefix(key).groups) {
      risk_sets.flags[risk_sets.groups[prefix.groups].position] |= kFirstInStratum;
    }
  });

  executor.parallel_for(partition_count, chunk_size, [=](int64_t partition) {
    // Writes encoded endpoint i at the next position of its key, and returns that position.
    const auto scatter = [&](int64_t chunk, int64_t i) {
      int32_t* const next_positions = histograms.get_histogram(chunk);
      const int32_t position_ahead = next_positions[keys[min(i + 16, endpoint_count - 1)] >> 32];
      prefetch(risk_sets.endpoints + position_ahead);
      if (kHasStart) prefetch(risk_sets.paired_positions + position_ahead);
      const int32_t position = next_positions[keys[i] >> 32]++;
      risk_sets.endpoints[position] = keys[i];
      return position;
    };
    const Range range = get_partition_range(row_count, partition, partition_count);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const int64_t exit_index = kHasStart * row_count + row;
      const int64_t entry_key = keys[row] >> 32, exit_key = keys[exit_index] >> 32;
      const uint32_t exit_kind = get_endpoint_kind(keys[exit_index]);
      const bool is_masked = exit_kind == kMasked;
      const int32_t exit_position = scatter(histograms.first_exit_chunk + partition, exit_index);
      if (kHasStart) {
        const int32_t entry_position = scatter(partition, row);
        risk_sets.paired_positions[entry_position] = is_masked ? entry_position : exit_position;
        risk_sets.paired_positions[exit_position] = is_masked ? exit_position : entry_position;
      }
      const KeyCounts at_entry = kHasStart ? prefixes[entry_key] : get_stratum_prefix(exit_key);
      const RiskSpan span{2 * at_entry.groups,
                          2 * prefixes[exit_key].groups + (exit_kind == kEvent)};
      risk_sets.spans[row] = is_masked ? RiskSpan{0, 0} : span;
    }
  });

  const int64_t mean_group_size = total.events / max(total.groups, 1);
  executor.parallel_for(total.groups, mean_group_size, [=](int64_t group_index) {
    const EventGroup group = risk_sets.groups[group_index];
    for (int32_t i = 0, size = risk_sets.get_group_size(group_index); i < size; ++i) {
      const int32_t row = risk_sets.get_row(group.position + i);
      risk_sets.events[group.first_event + i] = {row, static_cast<int32_t>(group_index)};
    }
  });
}

}  // namespace survext::SURVEXT_TARGET
