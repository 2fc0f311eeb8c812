// Weighted counts of each row's concordant, tied and comparable pairs, in O(n log n).
//
// An event is comparable with its partners: the rows of its risk set that are not events at the
// same time. A pair is concordant if the event's score is higher by more than the tolerance, and
// tied if the scores are within it. A scan over the time-sorted endpoints keeps the weights of the
// rows that can pair with the current row in a PrefixTree, indexed by score rank, so each count is
// a prefix sum. A NaN score in a risk set makes every sum NaN.

#include <utility>

#include "backends/cpu/device.h"
#include "backends/cpu/score_order.h"
#include "ops/concordance/common.h"
#include "ops/concordance/prefix_tree.h"
#include "risk_sets/risk_sets.h"

namespace survext::SURVEXT_TARGET {
namespace {

class PairCounter {
 public:
  PairCounter(Arena& arena, const ConcordanceArgs& args, const RiskSets& risk_sets)
      : args_(args),
        risk_sets_(risk_sets),
        order_(arena, args.row_count),
        tree_(arena, args.row_count),
        ranks_(arena.allocate<ScoreRanks>(args.row_count)) {}

  // Returns false if a score in a risk set is NaN.
  bool rank_scores(int thread_count) {
    const int64_t count =
        order_.sort(args_.score, args_.row_count, thread_count,
                    [this](int64_t row) { return !risk_sets_.spans[row].is_empty(); });
    const auto are_distinct = [this](int32_t lower_rank, int32_t higher_rank) {
      return order_.exceeds_tolerance(lower_rank, higher_rank, args_.tolerance);
    };
    memset(ranks_, 0, args_.row_count * sizeof(ScoreRanks));
    int32_t tied_begin = 0, tied_end = 0;
    for (int32_t rank = 0; rank < count; ++rank) {
      if (rank == tied_end && rank > 0 && are_distinct(rank - 1, rank)) tied_begin = rank;
      while (!args_.transitive_ties && are_distinct(tied_begin, rank)) ++tied_begin;
      tied_end = max(tied_end, rank + 1);
      while (tied_end < count &&
             !are_distinct(args_.transitive_ties ? tied_end - 1 : rank, tied_end)) {
        ++tied_end;
      }
      prefetch(ranks_ + order_.get_row(min<int64_t>(rank + kPrefetchDistance, count - 1)));
      ranks_[order_.get_row(rank)] = {tied_begin, rank, tied_end};
    }
    return count >= 0;
  }

  // Scans backward in time. The tree holds the rows that are at risk.
  void sum_for_events(PairSums* sums) {
    reset(sums);
    int64_t stratum_end = risk_sets_.endpoint_count;
    int64_t pending_end = risk_sets_.endpoint_count;  // Earlier positions are not yet in the tree.
    for (int64_t position = risk_sets_.endpoint_count - 1; position >= 0; --position) {
      prefetch_rows(sums, args_.partner_weight,
                    [=](int64_t distance) { return max<int64_t>(position - distance, 0); });
      const uint32_t kind = risk_sets_.get_kind(position);
      if (kind == kEvent) {
        const int64_t row = risk_sets_.get_row(position);
        const ScoreRanks ranks = ranks_[row];
        const double lower_weight = tree_.sum_before(ranks.tied_begin);
        sums[row] = {lower_weight, tree_.sum_before(ranks.tied_end) - lower_weight,
                     tree_.sum_all()};
      }
      // The events of one group are not comparable, so they enter the tree together, afterwards.
      if (kind != kEvent || risk_sets_.is_group_start(position)) {
        for (; pending_end > position; --pending_end) {
          add_row(pending_end - 1, args_.partner_weight, kind == kEntry ? -1 : kind != kMasked);
        }
      }
      if (position > 0 && risk_sets_.is_stratum_boundary(position)) {
        clear_rows(position, std::exchange(stratum_end, position));
      }
    }
  }

  // Scans forward in time. The tree holds the events so far, and a row gets the counts at its exit
  // minus those at its entry.
  void sum_for_partners(PairSums* sums) {
    reset(sums);
    const int64_t last_position = risk_sets_.endpoint_count - 1;
    int64_t stratum_begin = 0;
    int64_t pending_begin = 0;  // Events from this position on are not yet in the tree.
    for (int64_t position = 0; position <= last_position; ++position) {
      prefetch_rows(sums, args_.event_weight,
                    [=](int64_t distance) { return min(position + distance, last_position); });
      const uint32_t kind = risk_sets_.get_kind(position);
      if (kind != kEvent || risk_sets_.is_group_start(position)) {
        for (; pending_begin < position; ++pending_begin) {
          if (risk_sets_.get_kind(pending_begin) != kEvent) continue;
          add_row(pending_begin, args_.event_weight, 1);
        }
      }
      if (risk_sets_.is_stratum_boundary(position)) {
        clear_rows(std::exchange(stratum_begin, position), position);
      }
      if (kind == kMasked) continue;
      const int64_t row = risk_sets_.get_row(position);
      const ScoreRanks ranks = ranks_[row];
      const double sign = kind == kEntry ? -1 : 1, total_weight = tree_.sum_all();
      const double lower_or_tied_weight = tree_.sum_before(ranks.tied_end);
      sums[row].concordant += sign * (total_weight - lower_or_tied_weight);
      sums[row].tied += sign * (lower_or_tied_weight - tree_.sum_before(ranks.tied_begin));
      sums[row].comparable += sign * total_weight;
    }
  }

 private:
  // A row's score rank, and the range of ranks whose scores are tied with it.
  struct ScoreRanks {
    int32_t tied_begin, rank, tied_end;
  };

  int32_t get_rank(int64_t position) const { return ranks_[risk_sets_.get_row(position)].rank; }

  void reset(PairSums* sums) {
    tree_.clear();
    memset(sums, 0, args_.row_count * sizeof(PairSums));
  }

  void add_row(int64_t position, const VectorView& weights, double sign) {
    tree_.add(get_rank(position),
              is_present(weights) ? sign * read(weights, risk_sets_.get_row(position)) : sign);
  }

  void clear_rows(int64_t begin, int64_t end) {
    // The cache misses of one path take as long as clearing about a hundred consecutive leaves.
    if (64 * (end - begin) > args_.row_count) return tree_.clear();
    for (int64_t position = begin; position < end; ++position) tree_.clear_path(get_rank(position));
  }

  template <class GetPositionAhead>
  void prefetch_rows(const PairSums* sums, const VectorView& weights,
                     GetPositionAhead get_position_ahead) const {
    const int64_t row = risk_sets_.get_row(get_position_ahead(kPrefetchDistance));
    prefetch(ranks_ + row);
    prefetch(&sums[row].concordant);
    prefetch(&sums[row].comparable);
    if (is_present(weights)) prefetch(weights, row);
    tree_.prefetch_leaf(get_rank(get_position_ahead(kPrefetchDistance / 2)));
  }

  ConcordanceArgs args_;
  RiskSets risk_sets_;
  ScoreOrder order_;
  PrefixTree tree_;
  ScoreRanks* ranks_;  // Indexed by row.
};

void compute_pair_sums(const LaunchContext& context, const ConcordanceArgs& args) {
  const Device device(context);
  const auto risk_sets =
      view_layout<RiskSets>(device, args.risk_sets, args.row_count, args.has_start);
  PairCounter counter = allocate_workspace<PairCounter>(device, args, risk_sets);
  const bool has_nan = !counter.rank_scores(device.get_thread_count());
  for (PairSums* sums : {args.event_sums, args.partner_sums}) {
    if (sums == nullptr) continue;
    device.advise_huge_pages(sums, args.row_count * sizeof(PairSums));
    if (has_nan) {
      for (int64_t row = 0; row < args.row_count; ++row) sums[row] = {kNaN, kNaN, kNaN};
    } else if (sums == args.event_sums) {
      counter.sum_for_events(sums);
    } else {
      counter.sum_for_partners(sums);
    }
  }
}

// The stage of one column, with its scratch.
class ColumnPairTotals {
 public:
  ColumnPairTotals(Arena& arena, const ConcordanceArgs& args, const RiskSets& risk_sets,
                   PairSums* totals)
      : args_(allocate_event_sums(arena, args)),
        counter_(arena, args, risk_sets),
        totals_(totals) {}

  void operator()(Executor& executor) const {
    PairCounter counter = counter_;
    if (counter.rank_scores(executor.get_partition_count(args_.row_count))) {
      counter.sum_for_events(args_.event_sums);
      write_pair_totals(executor, args_, totals_);
    } else {
      *totals_ = {kNaN, kNaN, kNaN};
    }
  }

 private:
  ConcordanceArgs args_;
  PairCounter counter_;
  PairSums* totals_;
};

}  // namespace

template <>
const ConcordanceEntryPoints& get_entry_points() {
  static constexpr ConcordanceEntryPoints kEntryPoints{
      compute_pair_sums, compute_pair_totals<Device, ColumnPairTotals>};
  return kEntryPoints;
}

}  // namespace survext::SURVEXT_TARGET
