// The pair counts for CUDA. Each entry point is one launch of ParallelPairCounter.

#include "backends/cuda/device.cuh"
#include "ops/concordance/common.h"
#include "ops/concordance/parallel_counter.h"

namespace survext::SURVEXT_TARGET {
namespace {

void check_item_count(const ConcordanceArgs& args) {
  const int64_t item_count = ParallelPairCounter::get_max_item_count(args);
  if (item_count <= INT32_MAX) return;
  throw std::length_error("with these arguments, CUDA counts the pairs of at most " +
                          std::to_string(INT32_MAX / (item_count / args.row_count)) +
                          " rows; got " + std::to_string(args.row_count));
}

void compute_pair_sums(const LaunchContext& context, const ConcordanceArgs& args) {
  check_item_count(args);
  const Device device(context);
  const auto risk_sets =
      view_layout<RiskSets>(device, args.risk_sets, args.row_count, args.has_start);
  device.run_stage(args.row_count,
                   allocate_workspace<ParallelPairCounter>(device, args, risk_sets));
}

// The stage of one column, with its scratch.
class ColumnPairTotals {
 public:
  SURVEXT_HOST_DEVICE ColumnPairTotals(Arena& arena, const ConcordanceArgs& args,
                                       const RiskSets& risk_sets, PairSums* totals)
      : counter_(arena, allocate_event_sums(arena, args), risk_sets), totals_(totals) {}

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    counter_(executor);
    write_pair_totals(executor, counter_.get_args(), totals_);
  }

 private:
  ParallelPairCounter counter_;
  PairSums* totals_;
};

void compute_column_totals(const LaunchContext& context, const ConcordanceColumnsArgs& args) {
  check_item_count(PairTotalsBatch<ColumnPairTotals>{args, {}}.get_args(0));
  compute_pair_totals<Device, ColumnPairTotals>(context, args);
}

}  // namespace

template <>
const ConcordanceEntryPoints& get_entry_points() {
  static constexpr ConcordanceEntryPoints kEntryPoints{compute_pair_sums, compute_column_totals};
  return kEntryPoints;
}

}  // namespace survext::SURVEXT_TARGET
