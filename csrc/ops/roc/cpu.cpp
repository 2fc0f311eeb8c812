// The ROC areas of common.h on the CPU. Each thread takes whole curves, and scans each in one pass.

#include <vector>

#include "backends/cpu/device.h"
#include "backends/cpu/score_order.h"
#include "ops/roc/common.h"

namespace survext::SURVEXT_TARGET {
namespace {

// One thread's scratch and sort order.
class RocScanner {
 public:
  RocScanner(Arena& arena, const RocArgs& args)
      : args_(args),
        order_(arena, args.score.row_count),
        signed_weights_(arena.allocate<double>(args.score.row_count)) {}

  void compute_curve(int64_t curve_index) {
    const RocCurve curve = args_.curves[curve_index];
    const int64_t row_count = args_.score.row_count;
    const CurveWeights curve_weights(args_, curve_index);
    double* __restrict const weights = signed_weights_;
    for (int64_t row = 0; row < row_count; ++row) {
      weights[row] = curve_weights.get_signed_weight(row);
    }
    for (int64_t row = 0; args_.rows.entry_indices != nullptr && row < row_count; ++row) {
      weights[row] = select_or_zero(curve_weights.has_entered(row), weights[row]);
    }
    const bool is_sort_shared = args_.score.column_count == 1;
    if (!is_sort_shared || rank_count_ == 0) {
      const auto is_used = [=](int64_t row) { return is_sort_shared || weights[row] != 0; };
      rank_count_ = order_.sort(get_column(args_.score, curve.column), row_count, 1, is_used);
    }
    if (args_.placements == nullptr) return scan_scores<false>(curve_index, nullptr);
    double* placements = args_.placements + curve_index * row_count;
    memset(placements, 0, row_count * sizeof(double));
    scan_scores<true>(curve_index, placements);
  }

 private:
  template <bool kWritesPlacements>
  void scan_scores(int64_t curve_index, double* placements) const {
    const ScoreOrder order = order_;
    double case_weight = 0, control_weight = 0;              // Up to the current rank.
    double lower_case_weight = 0, lower_control_weight = 0;  // Below the current tied scores.
    double area = 0;
    for (int64_t rank = 0, tied_rank = 0; rank < rank_count_; ++rank) {
      prefetch(signed_weights_ + order.get_row(min(rank + kPrefetchDistance, rank_count_ - 1)));
      const double weight = signed_weights_[order.get_row(rank)];
      case_weight += (fabs(weight) + weight) / 2;
      control_weight += (fabs(weight) - weight) / 2;
      const bool is_tied_with_next =
          rank + 1 < rank_count_ && !order.exceeds_tolerance(rank, rank + 1, args_.tolerance);
      if (is_tied_with_next) continue;

      // For a case, and for a control.
      const double placement_values[] = {(lower_control_weight + control_weight) / 2,
                                         (lower_case_weight + case_weight) / 2};
      area += (case_weight - lower_case_weight) * placement_values[0];
      for (; kWritesPlacements && tied_rank <= rank; ++tied_rank) {
        const int32_t row = order.get_row(tied_rank);
        placements[row] = placement_values[signed_weights_[row] < 0];
      }
      lower_case_weight = case_weight;
      lower_control_weight = control_weight;
    }
    args_.sums[curve_index] = {rank_count_ < 0 ? kNaN : area, case_weight, control_weight};
  }

  RocArgs args_;
  ScoreOrder order_;
  double* signed_weights_;  // Indexed by row: positive for a case, and negative for a control.
  int64_t rank_count_ = 0;  // The result of the last sort.
};

void compute_roc_sums(const LaunchContext& context, const RocArgs& args) {
  const Device device(context);
  const int partition_count = min<int64_t>(
      args.curve_count,
      device.select_matrix_partition_count(4 * args.score.row_count * args.curve_count));
  std::vector<RocScanner> scanners;
  for (int partition = 0; partition < partition_count; ++partition) {
    scanners.push_back(allocate_workspace<RocScanner>(device, args));
  }
  // Round-robin, so that the threads read adjacent columns, which share cache lines, together.
  run_partitions(partition_count, device.get_thread_count(),
                 [=, scanners = scanners.data()](int partition) {
                   RocScanner scanner = scanners[partition];
                   for (int64_t i = partition; i < args.curve_count; i += partition_count) {
                     scanner.compute_curve(i);
                   }
                 });
}

}  // namespace

template <>
const RocEntryPoints& get_entry_points() {
  static constexpr RocEntryPoints kEntryPoints{compute_roc_sums};
  return kEntryPoints;
}

}  // namespace survext::SURVEXT_TARGET
