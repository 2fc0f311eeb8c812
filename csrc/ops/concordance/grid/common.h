// Counts the pairs of the interior cells (see api.h) in O(n K log n), and reads the matrix once.
//
// Only the events are sorted: by cell, and then by score. For each of a row's interior cells, a
// binary search splits the cell's events into those with a lower, a tied and a higher score, and
// prefix sums give their weights. A cell of m events has m + 1 bins, one for each result of that
// search. The sums of the events are prefix sums over a histogram of the rows in these bins.
//
// The histogram holds fixed-point numbers, because integer atomics give the same result in any
// order. The total weight fills 62 bits, so integer weights are exact.
#pragma once

#include "algorithms/score_sort.h"
#include "algorithms/segmented_scan.h"
#include "ops/concordance/grid/api.h"
#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

struct CopyRiskSpans {
  RiskSpansArgs args;
  const RiskSpan* spans;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    executor.parallel_for(args.row_count, [this](int64_t row) {
      args.slots[row] = spans[row].entry_slot;
      args.slots[args.row_count + row] = spans[row].exit_slot;
    });
  }
};

// The weights of the rows whose first tied event, and whose first higher event, follow a bin.
struct BinWeights {
  int64_t first_tied = 0, first_higher = 0;
};

SURVEXT_INLINE BinWeights operator+(const BinWeights& a, const BinWeights& b) {
  return {a.first_tied + b.first_tied, a.first_higher + b.first_higher};
}

SURVEXT_INLINE void add_atomically(int64_t* address, int64_t value) {
#ifdef __CUDACC__
  atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(value));
#else
  __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
#endif
}

class InteriorPairCounter {
 public:
  InteriorPairCounter(Arena& arena, const InteriorPairsArgs& args)
      : args_(args),
        bin_count_(args.event_count + args.cell_count),
        keys_(arena.allocate<uint64_t>(args.event_count)),
        alternate_buffer_(arena.allocate<uint64_t>(args.event_count)),
        first_bins_(arena.allocate<int32_t>(args.cell_count + 1)),
        bin_events_(arena.allocate<int32_t>(bin_count_)),
        bin_scores_(arena.allocate<double>(bin_count_)),
        block_scores_(arena.allocate<double>(bin_count_ / kBlockSize)),
        lower_weights_(arena.allocate<double>(bin_count_)),
        histogram_(arena.allocate<BinWeights>(args.event_sums ? bin_count_ : 0)) {}

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    sort_events(executor);
    const int fraction_bits = args_.event_sums ? prepare_histogram(executor) : 0;
    executor.parallel_for(args_.score.row_count, /*cost=*/8 * args_.score.column_count,
                          [this, fraction_bits](int64_t row) {
                            sum_row<Executor::kHasFastPaths ? 8 : 4>(row, fraction_bits);
                          });
    if (args_.event_sums) write_event_sums(executor, fraction_bits);
  }

 private:
  static constexpr int32_t kLastBin = -1;  // In `bin_events_`: no event follows the bin.
  // A search first finds a block of bins, in an array that is small enough to stay in the cache.
  static constexpr int32_t kBlockSize = 16;

  SURVEXT_INLINE bool is_first_bin(int64_t bin) const {
    return bin == 0 || bin_events_[bin - 1] == kLastBin;
  }

  SURVEXT_INLINE double read_partner_weight(int64_t row) const {
    if (args_.first_cell[row] >= args_.end_cell[row]) return 0;
    return is_present(args_.partner_weight) ? read(args_.partner_weight, row) : 1;
  }

  // Writes every array but the histogram.
  template <class Executor>
  SURVEXT_INLINE void sort_events(Executor& executor) const {
    const int64_t count = args_.event_count;
    const SortedScores order =
        sort_by_score(executor, args_.event_score, count, keys_, alternate_buffer_);
    executor.parallel_for(count, [this, order](int64_t rank) {
      const uint32_t event = order.get_row(rank);
      order.keys[rank] = static_cast<uint64_t>(args_.event_cell[event]) << 32 | event;
    });
    const uint64_t* const keys =
        executor.sort(order.keys, order.free_buffer, count, 32, bit_width(args_.cell_count));
    executor.parallel_for(count, [this, keys, count](int64_t rank) {
      const int64_t cell = keys[rank] >> 32, bin = rank + cell;
      const int32_t event = static_cast<uint32_t>(keys[rank]);
      bin_events_[bin] = event;
      bin_scores_[bin] = read(args_.event_score, event);
      if (rank == 0) first_bins_[0] = 0;
      if (rank + 1 < count && keys[rank + 1] >> 32 == keys[rank] >> 32) return;
      bin_events_[bin + 1] = kLastBin;
      bin_scores_[bin + 1] = kInfinity;
      first_bins_[cell + 1] = bin + 2;
    });
    segmented_exclusive_scan<double>(
        executor, bin_count_,
        [this](int64_t bin) {
          const int32_t event = bin_events_[bin];
          const bool is_weighted = event != kLastBin && is_present(args_.event_weight);
          return Segmented<double>{is_weighted ? read(args_.event_weight, event) : 1,
                                   is_first_bin(bin)};
        },
        [this](int64_t bin, double prefix, double) {
          lower_weights_[bin] = prefix;
          if ((bin + 1) % kBlockSize == 0) block_scores_[bin / kBlockSize] = bin_scores_[bin];
        });
  }

  // Clears the histogram, and returns the number of fraction bits of its fixed-point numbers.
  template <class Executor>
  SURVEXT_INLINE int prepare_histogram(Executor& executor) const {
    executor.parallel_for(bin_count_, [this](int64_t bin) { histogram_[bin] = {}; });
    const double total_weight = executor.template reduce<double>(
        args_.score.row_count, [this](int64_t row) { return read_partner_weight(row); });
    return total_weight > 0 ? 61 - ilogb(min(total_weight, 1e308)) : 0;
  }

  // Advances each lane's index to the first of `sorted_scores` that is higher than its score, but
  // not beyond its last index. The lanes run in lockstep, so that their loads overlap.
  template <int kLanes>
  SURVEXT_INLINE void find_first_higher(const double* sorted_scores, const double (&scores)[kLanes],
                                        int32_t (&indices)[kLanes],
                                        const int32_t (&last_indices)[kLanes]) const {
    const double tolerance = args_.tolerance;
    int32_t max_distance = 0;
    SURVEXT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      max_distance = max(max_distance, last_indices[lane] - indices[lane]);
    }
    for (int32_t step = (1u << bit_width(max_distance)) / 2; step > 0; step /= 2) {
      SURVEXT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const int32_t distance = min(step, last_indices[lane] - indices[lane]);
        const double event_score = sorted_scores[max(indices[lane] + distance - 1, 0)];
        indices[lane] += distance & (exceeds_tolerance(scores[lane], event_score, tolerance) - 1);
      }
    }
  }

  template <int kLanes>
  SURVEXT_INLINE void sum_row(int64_t row, int fraction_bits) const {
    const int32_t end_cell = args_.end_cell[row];
    const int64_t score_row =
        is_present(args_.score_row) ? read_integer(args_.score_row, row) : row;
    const int64_t fixed_weight =
        args_.event_sums ? llrint(ldexp(read_partner_weight(row), fraction_bits)) : 0;
    PairSums sums{};
    for (int32_t first_cell = args_.first_cell[row]; first_cell < end_cell; first_cell += kLanes) {
      double scores[kLanes];
      int32_t bins[kLanes], last_bins[kLanes], blocks[kLanes], last_blocks[kLanes];
      SURVEXT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const int32_t cell = min(first_cell + lane, end_cell - 1);
        scores[lane] = read(flatten(args_.score),
                            get_flat_index(args_.score, score_row, args_.cell_column[cell]));
        bins[lane] = first_bins_[cell];
        last_bins[lane] = first_bins_[cell + 1] - 1;
        blocks[lane] = bins[lane] / kBlockSize;
        last_blocks[lane] = last_bins[lane] / kBlockSize;
      }
      find_first_higher(block_scores_, scores, blocks, last_blocks);
      SURVEXT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        bins[lane] = max(bins[lane], blocks[lane] * kBlockSize);
        last_bins[lane] = min(last_bins[lane], (blocks[lane] + 1) * kBlockSize - 1);
        for (int end = 0; end < 2; ++end) {
          const int32_t bin = end ? last_bins[lane] : bins[lane];
          prefetch(bin_scores_ + bin);
          if (is_present(args_.event_weight)) prefetch(lower_weights_ + bin);
        }
      }
      find_first_higher(bin_scores_, scores, bins, last_bins);
      SURVEXT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (first_cell + lane >= end_cell) break;
        add_cell(first_cell + lane, scores[lane], bins[lane], fixed_weight, sums);
      }
    }
    args_.partner_sums[row] = sums;
  }

  SURVEXT_INLINE void add_cell(int32_t cell, double score, int32_t higher_bin, int64_t fixed_weight,
                               PairSums& sums) const {
    if (score != score) {
      sums = {kNaN, kNaN, kNaN};
      return;
    }
    const int32_t tied_bin =
        higher_bin - count_leading_matches(higher_bin - first_bins_[cell], [&](int64_t i) {
          return !exceeds_tolerance(bin_scores_[higher_bin - 1 - i], score, args_.tolerance);
        });
    const auto get_lower_weight = [&](int32_t bin) -> double {
      return is_present(args_.event_weight) ? lower_weights_[bin] : bin - first_bins_[cell];
    };
    const double cell_weight = get_lower_weight(first_bins_[cell + 1] - 1);
    sums.concordant += cell_weight - get_lower_weight(higher_bin);
    sums.tied += get_lower_weight(higher_bin) - get_lower_weight(tied_bin);
    sums.comparable += cell_weight;
    if (fixed_weight == 0) return;
    add_atomically(&histogram_[tied_bin].first_tied, fixed_weight);
    add_atomically(&histogram_[higher_bin].first_higher, fixed_weight);
  }

  template <class Executor>
  SURVEXT_INLINE void write_event_sums(Executor& executor, int fraction_bits) const {
    segmented_exclusive_scan<BinWeights>(
        executor, bin_count_,
        [this](int64_t bin) { return Segmented<BinWeights>{histogram_[bin], is_first_bin(bin)}; },
        [this](int64_t bin, BinWeights prefix, BinWeights value) {
          histogram_[bin] = prefix + value;
        });
    executor.parallel_for(bin_count_, /*cost=*/16, [this, fraction_bits](int64_t bin) {
      const int32_t event = bin_events_[bin];
      if (event == kLastBin) return;
      const auto to_double = [=](int64_t weight) {
        return ldexp(static_cast<double>(weight), -fraction_bits);
      };
      const BinWeights lower = histogram_[bin];
      const BinWeights total = histogram_[first_bins_[args_.event_cell[event] + 1] - 1];
      args_.event_sums[event] = {to_double(lower.first_higher),
                                 to_double(lower.first_tied - lower.first_higher),
                                 to_double(total.first_higher)};
    });
  }

  InteriorPairsArgs args_;
  int64_t bin_count_;
  uint64_t *keys_, *alternate_buffer_;
  int32_t* first_bins_;  // Indexed by cell, with a sentinel.
  // Indexed by bin.
  int32_t* bin_events_;    // The event that follows the bin.
  double* bin_scores_;     // That event's score.
  double* block_scores_;   // The last of each kBlockSize `bin_scores_`.
  double* lower_weights_;  // The weight of the cell's events before the bin.
  BinWeights* histogram_;
};

template <class Device>
void copy_risk_spans(const LaunchContext& context, const RiskSpansArgs& args) {
  const Device device(context);
  const auto risk_sets =
      view_layout<RiskSets>(device, args.risk_sets, args.row_count, args.has_start);
  device.run_stage(args.row_count, CopyRiskSpans{args, risk_sets.spans});
}

template <class Device>
void compute_interior_pair_sums(const LaunchContext& context, const InteriorPairsArgs& args) {
  const Device device(context);
  const int64_t size = args.score.row_count * ceil_div(args.score.column_count, 4);
  device.run_stage(size, allocate_workspace<InteriorPairCounter>(device, args));
}

template <class Device>
constexpr ConcordanceGridEntryPoints kConcordanceGridEntryPoints{
    copy_risk_spans<Device>, compute_interior_pair_sums<Device>};

}  // namespace survext::SURVEXT_TARGET
