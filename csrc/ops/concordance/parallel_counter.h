// The pair sums of api.h as a stage, for CUDA: a sort by score, and then InversionSums.
//
// A row's key is exit_slot / 2, and a row is a partner of each event with a smaller key. So in
// order of score, an event's concordant weight is that of the earlier items with a greater key.
// With `start` or strata, a row has a second item, with the key entry_slot / 2 and the negated
// weight, which cancels the first for the events before its entry. For the sums of the partners,
// the keys are complemented, only events have a weight, and an entry's sum is subtracted.
//
// The sum at a row's own item is right if no other score is tied with the row's. A tied row instead
// gets two queries: items of weight 0, before and after the range of its tied ranks.
#pragma once

#include "algorithms/inversion_sums.h"
#include "algorithms/score_sort.h"
#include "algorithms/segmented_scan.h"
#include "ops/concordance/api.h"
#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {

class ParallelPairCounter {
 public:
  SURVEXT_HOST_DEVICE ParallelPairCounter(Arena& arena, const ConcordanceArgs& args,
                                          const RiskSets& risk_sets)
      : args_(args),
        risk_sets_(risk_sets),
        has_entries_(args.has_start || args.has_strata),
        inversions_(arena, get_max_item_count(args)),
        rows_(arena.allocate<int32_t>(args.row_count)),
        tied_ranks_(arena.allocate<TiedRanks>(args.row_count)),
        query_prefixes_(arena.allocate<uint32_t>(args.row_count + 1)) {}

  static SURVEXT_HOST_DEVICE int64_t get_max_item_count(const ConcordanceArgs& args) {
    if (!args.has_start && !args.has_strata) return 3 * args.row_count;
    return (args.partner_sums != nullptr ? 6 : 4) * args.row_count;
  }

  SURVEXT_HOST_DEVICE const ConcordanceArgs& get_args() const { return args_; }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int32_t rank_count = rank_scores(executor);
    const int32_t used_nan_count = executor.template reduce<int32_t>(
        args_.row_count - rank_count,
        [&](int64_t i) { return int32_t{!risk_sets_.spans[rows_[rank_count + i]].is_empty()}; });
    const int role_count = args_.partner_sums != nullptr ? 2 : 1;
#pragma unroll 1
    for (int role = 0; role < role_count; ++role) {
      const bool for_partners = role == 1;
      const double fill_value = used_nan_count > 0 ? kNaN : 0;
      executor.parallel_for(args_.row_count, [&](int64_t row) {
        get_sums(for_partners)[row] = {fill_value, fill_value, fill_value};
      });
      if (used_nan_count > 0) continue;
      sum_comparable_weights(executor, for_partners);
      sum_lower_weights(executor, for_partners, rank_count);
    }
  }

 private:
  // The indices of a rank's items in the sequence. Each is that of the exit, and an entry follows.
  struct ItemIndices {
    uint32_t own, lower_query, upper_query;
  };

  SURVEXT_INLINE PairSums* get_sums(bool for_partners) const {
    return for_partners ? args_.partner_sums : args_.event_sums;
  }

  // The weight that the row adds to the sums of other rows.
  SURVEXT_INLINE double read_weight(bool for_partners, int64_t row) const {
    const VectorView& weights = for_partners ? args_.event_weight : args_.partner_weight;
    return is_present(weights) ? read(weights, row) : 1;
  }

  SURVEXT_INLINE bool has_pairs(bool for_partners, const RiskSpan& span) const {
    return for_partners ? !span.is_empty() : span.is_event();
  }

  // Writes `rows_` and `tied_ranks_`, and returns the number of scores that are not NaN.
  template <class Executor>
  SURVEXT_INLINE int32_t rank_scores(Executor& executor) const {
    uint64_t* const scratch = inversions_.get_scratch();
    const SortedScores order =
        sort_by_score(executor, args_.score, args_.row_count, scratch, scratch + args_.row_count);
    double* scores = reinterpret_cast<double*>(order.free_buffer);
    executor.parallel_for(args_.row_count, [&](int64_t rank) {
      rows_[rank] = order.get_row(rank);
      scores[rank] = read(args_.score, order.get_row(rank));
    });
    double tolerance = args_.tolerance;
    if (args_.transitive_ties && tolerance > 0) {  // Replaces each score by the index of its chain.
      double* const chain_indices = reinterpret_cast<double*>(order.keys);
      executor.template scan<int32_t>(
          order.count,
          [=](int64_t rank) {
            return int32_t{rank > 0 &&
                           exceeds_tolerance(scores[rank - 1], scores[rank], tolerance)};
          },
          [=](int64_t rank, int32_t prefix, int32_t value) {
            chain_indices[rank] = prefix + value;
          });
      scores = chain_indices;
      tolerance = 0;
    }
    executor.parallel_for(order.count, [&](int64_t rank) {
      tied_ranks_[rank] = find_tied_ranks(scores, order.count, rank, tolerance);
    });
    return order.count;
  }

  // The comparable weight does not depend on the scores. It is a sum over the later endpoints of
  // the stratum or, for a partner, over the earlier events.
  template <class Executor>
  SURVEXT_INLINE void sum_comparable_weights(Executor& executor, bool for_partners) const {
    const int64_t count = risk_sets_.endpoint_count;
    double* const prefixes = reinterpret_cast<double*>(inversions_.get_scratch());
    const auto get_position = [=](int64_t i) { return for_partners ? i : count - 1 - i; };
    segmented_exclusive_scan<double>(
        executor, count,
        [&](int64_t i) {
          const int64_t position = get_position(i);
          const uint32_t kind = risk_sets_.get_kind(position);
          const bool is_summed = for_partners ? kind == kEvent : kind != kMasked;
          const double weight =
              is_summed ? read_weight(for_partners, risk_sets_.get_row(position)) : 0;
          return Segmented<double>{kind == kEntry ? -weight : weight,
                                   risk_sets_.is_stratum_boundary(position + !for_partners)};
        },
        [=](int64_t i, double prefix, double) { prefixes[get_position(i)] = prefix; });
    executor.parallel_for(count, [&](int64_t position) {
      const uint32_t kind = risk_sets_.get_kind(position);
      if (kind == kMasked || kind == kEntry || (kind != kEvent && !for_partners)) return;
      const int64_t row = risk_sets_.get_row(position);
      int64_t exit_position = position;
      if (kind == kEvent) {  // The events of one group are not comparable.
        const int32_t group_index = risk_sets_.spans[row].exit_slot / 2;
        exit_position = risk_sets_.groups[group_index].position;
        if (!for_partners) exit_position += risk_sets_.get_group_size(group_index) - 1;
      }
      double sum = prefixes[exit_position];
      if (for_partners && args_.has_start) sum -= prefixes[risk_sets_.paired_positions[position]];
      get_sums(for_partners)[row].comparable = sum;
    });
  }

  // Between two ranks lie the upper queries of the ranges that end there, and then the lower
  // queries of those that begin there, each in order of rank. Ties are symmetric, so the ranges
  // that begin at or before a rank are those of the ranks below the end of its own range, and the
  // ranges that end at or before it are those of the ranks below the beginning.
  SURVEXT_INLINE ItemIndices get_item_indices(int32_t rank, const TiedRanks& tied) const {
    const uint32_t items_per_row = 1 + has_entries_;
    const uint32_t* const queries = query_prefixes_;
    const uint32_t own = items_per_row * rank + queries[tied.begin] + queries[tied.end];
    if (tied.end - tied.begin == 1) return {own, own, own};
    return {own,
            items_per_row * tied.begin + queries[rank] + queries[tied_ranks_[tied.begin].begin],
            items_per_row * tied.end + queries[rank] + queries[tied_ranks_[tied.end - 1].end]};
  }

  // Writes `concordant` and `tied`. `comparable` must have been written.
  template <class Executor>
  SURVEXT_INLINE void sum_lower_weights(Executor& executor, bool for_partners,
                                        int32_t rank_count) const {
    const bool queries_entries = for_partners && has_entries_;
    const uint32_t query_count = executor.template scan<uint32_t>(
        rank_count + 1,
        [&](int64_t rank) -> uint32_t {
          if (rank == rank_count || tied_ranks_[rank].end - tied_ranks_[rank].begin == 1) return 0;
          return has_pairs(for_partners, risk_sets_.spans[rows_[rank]]) ? 1 + queries_entries : 0;
        },
        [&](int64_t rank, uint32_t prefix, uint32_t) { query_prefixes_[rank] = prefix; });

    const uint32_t group_count = risk_sets_.header->group_count;
    executor.parallel_for(rank_count, [&](int64_t rank) {
      const int32_t row = rows_[rank];
      const RiskSpan span = risk_sets_.spans[row];
      const ItemIndices indices = get_item_indices(rank, tied_ranks_[rank]);
      const auto get_key = [=](int32_t slot) {
        return for_partners ? group_count - slot / 2 : slot / 2;
      };
      const uint32_t exit_key = get_key(span.exit_slot), entry_key = get_key(span.entry_slot);
      const double weight = has_pairs(!for_partners, span) ? read_weight(for_partners, row) : 0;
      inversions_.set_item(indices.own, exit_key, weight);
      if (has_entries_)
        inversions_.set_item(indices.own + 1, entry_key, for_partners ? 0 : -weight);
      if (indices.lower_query == indices.own || !has_pairs(for_partners, span)) return;
      inversions_.set_item(indices.lower_query, exit_key, 0);
      inversions_.set_item(indices.upper_query, exit_key, 0);
      if (!queries_entries) return;
      inversions_.set_item(indices.lower_query + 1, entry_key, 0);
      inversions_.set_item(indices.upper_query + 1, entry_key, 0);
    });

    const uint32_t item_count = (1u + has_entries_) * rank_count + 2 * query_count;
    const double* const item_sums =
        inversions_.compute(executor, item_count, bit_width(group_count));

    executor.parallel_for(rank_count, [&](int64_t rank) {
      const int32_t row = rows_[rank];
      if (!has_pairs(for_partners, risk_sets_.spans[row])) return;
      const ItemIndices indices = get_item_indices(rank, tied_ranks_[rank]);
      const auto get_sum = [=](uint32_t index) {
        return item_sums[index] - (queries_entries ? item_sums[index + 1] : 0);
      };
      const double lower_weight = get_sum(indices.lower_query);
      const double lower_or_tied_weight = get_sum(indices.upper_query);
      PairSums& sums = get_sums(for_partners)[row];
      sums.concordant = for_partners ? sums.comparable - lower_or_tied_weight : lower_weight;
      sums.tied = lower_or_tied_weight - lower_weight;
    });
  }

  ConcordanceArgs args_;
  RiskSets risk_sets_;
  bool has_entries_;
  InversionSums inversions_;
  // Indexed by rank.
  int32_t* rows_;
  TiedRanks* tied_ranks_;
  uint32_t* query_prefixes_;  // The number of lower queries of the lower ranks.
};

}  // namespace survext::SURVEXT_TARGET
