// Ranks the distinct (stratum, time) pairs: the endpoint sort, and then one scan that counts the
// changes of time. Equal times share a rank. An invalid row sets Status bits in the header, and is
// ranked as a censored row at time 0 of the first stratum. api.h has the outputs' shapes.
#pragma once

#include "ops/time_ranks/api.h"
#include "risk_sets/endpoint_sort.h"

namespace survext::SURVEXT_TARGET {

struct RankCounts {
  int32_t times = 0, events = 0;
};

SURVEXT_INLINE RankCounts operator+(RankCounts a, RankCounts b) {
  return {a.times + b.times, a.events + b.events};
}

struct ComputeTimeRanks {
  struct Scratch : SortScratch {
    uint32_t* endpoints;
    uint8_t* flags;

    Scratch(Arena& arena, int64_t row_count)
        : SortScratch(arena, row_count),
          endpoints(arena.allocate<uint32_t>(row_count)),
          flags(arena.allocate<uint8_t>(row_count)) {}
  };

  // The numbers of rows and of events that have a lower rank.
  struct RankPrefix {
    int32_t row_count, event_count;
  };

  TimeRanksArgs args;
  Scratch scratch;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const Outcomes& outcomes = args.outcomes;
    const int64_t row_count = outcomes.row_count;
    const CodeRange range =
        encode_endpoints</*kAllowsStartAndWeight=*/false>(executor, outcomes, scratch);
    sort_endpoints(executor, outcomes, SortKey(range, outcomes, scratch.time_codes), scratch,
                   scratch.endpoints, scratch.flags);

    const uint32_t* const endpoints = scratch.endpoints;
    RankPrefix* const prefixes = scratch.time_codes.reuse_as<RankPrefix>(row_count);
    const RankCounts total = executor.template scan<RankCounts>(
        row_count,
        [=, flags = scratch.flags](int64_t position) {
          return RankCounts{(flags[position] & kNewTime) != 0,
                            get_endpoint_kind(endpoints[position]) == kEvent};
        },
        [=, ranks = args.rank, first_rows = args.first_row](int64_t position, RankCounts prefix,
                                                            RankCounts value) {
          const int32_t row = get_endpoint_row(endpoints[position]);
          store_if(value.times, first_rows + prefix.times, row);
          store_if(value.times, prefixes + prefix.times,
                   RankPrefix{static_cast<int32_t>(position), prefix.events});
          if (ranks == nullptr) return;
          const int64_t ahead = min(position + kPrefetchDistance, row_count - 1);
          prefetch_to_write(ranks + get_endpoint_row(endpoints[ahead]));
          ranks[row] = prefix.times + value.times - 1;
        },
        /*cost=*/4);

    double* const counts = args.at_risk_counts;
    executor.parallel_for(1, [=, header = args.header, status = range.status](int64_t) {
      header[0] = status;
      header[1] = total.times;
      if (counts) counts[total.times] = counts[row_count + 1 + total.times] = 0;
    });
    executor.parallel_for(counts ? total.times : 0, [=](int64_t rank) {
      const int32_t events_through_rank =
          rank + 1 < total.times ? prefixes[rank + 1].event_count : total.events;
      const int32_t at_risk_count = row_count - prefixes[rank].row_count;
      counts[rank] = at_risk_count;
      counts[row_count + 1 + rank] =
          at_risk_count - (events_through_rank - prefixes[rank].event_count);
    });
  }
};

template <class Device>
void run_time_ranks(const LaunchContext& context, const TimeRanksArgs& args) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto scratch = allocate_workspace<ComputeTimeRanks::Scratch>(device, row_count);
  if (args.at_risk_counts) {
    device.advise_huge_pages(args.at_risk_counts, 2 * row_count * sizeof(double));
  }
  device.run_stage(row_count, ComputeTimeRanks{args, scratch});
}

template <class Device>
constexpr TimeRanksEntryPoints kTimeRanksEntryPoints{run_time_ranks<Device>};

}  // namespace survext::SURVEXT_TARGET
