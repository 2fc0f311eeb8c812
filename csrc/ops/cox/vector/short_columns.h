// The fast path kShortColumns: the scalar loss of many outcomes of a small batch, on the CPU.
//
// Each SIMD lane takes one outcome, and every row is compared with every other. For up to 160
// rows these n^2 comparisons take less time than a sort and its scans, which have no SIMD form.
//
// A row's key has the order of its time, and puts events before censorings. So the risk set of an
// event is the rows with a greater key, which survive it, and the rows with its key, which are its
// event group. The formulas are those of ops/cox/group_loss.h and hazard_gradient.h, with the r-th
// denominator of a group assigned to its r-th row.
#pragma once

#include "backends/cpu/device.h"
#include "ops/cox/vector/columns.h"

namespace survext::SURVEXT_TARGET {

// kLanes<float> consecutive outcomes. Each array has one vector for each row.
class ShortColumns {
 public:
  static constexpr int kLaneCount = kLanes<float>, kMaxRowCount = kLaneCount < 8 ? 80 : 160;

  static bool accepts(const CoxColumnsArgs& args) {
    const OutcomeColumns& outcomes = args.outcomes;
    return outcomes.row_count <= kMaxRowCount && 2 * outcomes.column_count >= kLaneCount &&
           args.log_hz.dtype != Dtype::float64 && !is_present(outcomes.start) &&
           !is_present(outcomes.strata) && !args.risk_sets.data;
  }

  ShortColumns(const CoxColumnsArgs& args, Range columns)
      : args_(args), columns_(columns), row_count_(args.outcomes.row_count) {}

  // Writes each column's reduced loss, and `column_factor` times its gradient. Returns false,
  // without writing, if a value is invalid or beyond the ranges that suit sums in float32.
  bool try_compute(double column_factor, LossSums* results, const MatrixView& gradient) {
    if (!read_rows()) return false;
    compare_rows([this](int i, Floats survivor_sum, Ints tie_count) {
      denominators_[i] = survivor_sum;
      tie_counts_[i] = tie_count;
    });
    Floats divisor{};
    for (int i = 0; i < row_count_; ++i) divisor += add_event_group(i);
    const Floats sum = sum_terms();
    const bool divides = args_.reduction != Reduction::sum;
    const Floats factor = divides ? 1 / (divisor > 0 ? divisor : 1) : splat(1.0f);
    for (int lane = 0; lane < columns_.end - columns_.begin; ++lane) {
      results[columns_.begin + lane] = {double{sum[lane]} * factor[lane], 0, 0};
    }
    compute_gradient(factor * static_cast<float>(column_factor));
    copy_strided(reinterpret_cast<const float*>(log_hz_), 1, kLaneCount,
                 static_cast<float*>(get_column(gradient, columns_.begin).data),
                 gradient.column_stride, gradient.row_stride, columns_.end - columns_.begin,
                 row_count_);
    return true;
  }

 private:
  using Floats = Vector<float>;
  using Ints = Vector<int32_t, kLaneCount>;
  static constexpr int kBlockRows = 4;  // Rows whose sums stay in registers.
  static constexpr float kMaxLogHazard = 30, kMinWeight = 1e-6, kMaxWeight = 1e6;

  static SURVEXT_INLINE Floats select_or_zero(Ints mask, Floats x) {
    return bit_cast<Floats>(mask & bit_cast<Ints>(x));
  }

  // Returns whether float32 holds every value exactly. The last column fills the unused lanes.
  __attribute__((noinline)) bool read_matrix(const MatrixView& matrix, Floats* rows) const {
    const int last_lane = columns_.end - columns_.begin - 1, row_count = row_count_;
    const VectorView first_column = get_column(matrix, columns_.begin);
    const bool is_dense = matrix.column_stride == 1 && last_lane == kLaneCount - 1;
    bool is_exact = true;
    const auto read_dense = [&](auto element) {
      using Element = decltype(element);
      for (int i = 0; i < row_count; ++i) {
        const Element* const row = &get_element<Element>(first_column, i);
        if constexpr (std::is_same_v<Element, uint8_t>) {
          const auto codes = load_bytes<Vector<uint8_t, kLaneCount>>(row);
          rows[i] = __builtin_convertvector(__builtin_convertvector(codes, Ints), Floats);
        } else if constexpr (!std::is_same_v<Element, double>) {
          rows[i] = load(row);
        }
      }
      return true;
    };
    if (is_dense && matrix.dtype == Dtype::uint8) return read_dense(uint8_t{});
    if (is_dense && matrix.dtype != Dtype::float64 && !is_integer(matrix.dtype)) {
      dispatch_float_dtype(matrix.dtype, read_dense);
      return true;
    }
    const auto read_value = [&](int i, int lane) {
      const VectorView elements{first_column.data, 1, matrix.dtype};
      const ExactTime value = read_exact_time(elements, get_flat_index(matrix, i, lane));
      const float rounded = value.high;
      is_exact &= (value.low == 0) & !(fabs(rounded - value.high) > 0);
      return rounded;
    };
    for (int i = 0; i < row_count; ++i) {
      rows[i] = splat(read_value(i, last_lane));
      for (int lane = 0; !is_shared(matrix) && lane < last_lane; ++lane) {
        rows[i][lane] = read_value(i, lane);
      }
    }
    return is_exact;
  }

  // A masked row becomes one of hazard 0 that is censored at time 0.
  bool read_rows() {
    const OutcomeColumns& outcomes = args_.outcomes;
    Floats *const times = denominators_, *const events = coefficients_;
    const bool has_weight = is_present(outcomes.weight);
    if (!read_matrix(outcomes.time, times) || !read_matrix(outcomes.event, events)) return false;
    read_matrix(args_.log_hz, log_hz_);
    if (has_weight && !read_matrix(outcomes.weight, event_weights_)) return false;
    Ints is_unsupported{};
    for (int i = 0; i < row_count_; ++i) {
      const Floats weight = has_weight ? event_weights_[i] : splat(1.0f);
      const Ints is_used = weight != 0, is_event = is_used & (events[i] == 1);
      is_unsupported |=
          is_used & ~((times[i] >= 0) & (times[i] < splat<float>(kInfinity)) &
                      (is_event | (events[i] == 0)) & (weight >= kMinWeight) &
                      (weight <= kMaxWeight) & (max(log_hz_[i], -log_hz_[i]) <= kMaxLogHazard));
      // The shift discards the sign of -0, and flipping the top bit gives the signed order.
      const auto doubled_bits = bit_cast<Vector<uint32_t>>(times[i]) << 1;
      keys_[i] = ((is_used & bit_cast<Ints>(doubled_bits)) | (is_event + 1)) ^ INT32_MIN;
      log_hz_[i] = select_or_zero(is_used, log_hz_[i]);
      hazards_[i] = weight * math::exp(log_hz_[i]);
      event_weights_[i] = select_or_zero(is_event, weight);
    }
    for (int i = row_count_; i % kBlockRows != 0; ++i) keys_[i] = Ints{};
    return !is_any_set(is_unsupported);
  }

  // Calls callback(i, the hazards of the rows with a greater key, the number with an equal key).
  template <class Fn>
  SURVEXT_INLINE void compare_rows(Fn callback) const {
    for (int first = 0; first < row_count_; first += kBlockRows) {
      Floats sums[kBlockRows] = {};
      Ints counts[kBlockRows] = {};
      for (int j = 0; j < row_count_; ++j) {
        SURVEXT_UNROLL
        for (int k = 0; k < kBlockRows; ++k) {
          sums[k] += select_or_zero(keys_[j] > keys_[first + k], hazards_[j]);
          counts[k] -= keys_[j] == keys_[first + k];
        }
      }
      for (int k = 0; k < kBlockRows; ++k) callback(first + k, sums[k], counts[k]);
    }
  }

  SURVEXT_INLINE bool has_tied_event(int i) const {
    return is_any_set((tie_counts_[i] > 1) & (event_weights_[i] > 0));
  }

  // Completes row i's denominator with its event group, and returns its part of the divisor.
  SURVEXT_INLINE Floats add_event_group(int i) {
    const Ints is_event = event_weights_[i] > 0;
    Floats event_sum = hazards_[i], mean_weight = event_weights_[i], share = splat(1.0f);
    Ints rank{};
    if (has_tied_event(i)) {
      event_sum = mean_weight = Floats{};
      const auto add_rows = [&](int begin, int end, bool precede_row) {
        for (int j = begin; j < end; ++j) {
          const Ints is_tied = keys_[j] == keys_[i];
          event_sum += select_or_zero(is_tied, hazards_[j]);
          mean_weight += select_or_zero(is_tied, event_weights_[j]);
          if (precede_row) rank -= is_tied;
        }
      };
      add_rows(0, i, true);
      add_rows(i, row_count_, false);
      const Floats tie_count = __builtin_convertvector(tie_counts_[i], Floats);
      mean_weight /= tie_count;
      if (args_.efron) share = __builtin_convertvector(tie_counts_[i] - rank, Floats) / tie_count;
    }
    denominators_[i] = is_event ? denominators_[i] + share * event_sum : 1;
    mean_weights_[i] = select_or_zero(is_event, mean_weight);
    coefficients_[i] = mean_weights_[i] / denominators_[i];
    event_coefficients_[i] = share * coefficients_[i];
    if (args_.reduction != Reduction::mean) return event_weights_[i];
    return select_or_zero(is_event & (rank == 0), splat(1.0f));
  }

  Floats sum_terms() const {
    Floats sum{};
    for (int i = 0; i < row_count_; ++i) {
      // The logarithm is of a ratio, so that an offset of all the log hazards costs no accuracy.
      const Floats weight = event_weights_[i], mean_weight = mean_weights_[i];
      const Floats ratio = weight > 0 ? denominators_[i] * (weight / hazards_[i]) : 1;
      sum += mean_weight * math::log(ratio) + (mean_weight - weight) * log_hz_[i];
    }
    return sum;
  }

  // Overwrites log_hz_ with `factor` times the gradient of the sum of the terms.
  void compute_gradient(Floats factor) {
    for (int first = 0; first < row_count_; first += kBlockRows) {
      Floats sums[kBlockRows] = {};
      for (int i = 0; i < row_count_; ++i) {
        SURVEXT_UNROLL
        for (int k = 0; k < kBlockRows; ++k) {
          sums[k] += select_or_zero(keys_[first + k] > keys_[i], coefficients_[i]);
        }
      }
      for (int j = first; j < min(first + kBlockRows, row_count_); ++j) {
        Floats own_sum = event_coefficients_[j];
        if (has_tied_event(j)) {
          own_sum = Floats{};
          for (int i = 0; i < row_count_; ++i) {
            own_sum += select_or_zero(keys_[i] == keys_[j], event_coefficients_[i]);
          }
        }
        log_hz_[j] = factor * (hazards_[j] * (sums[j - first] + own_sum) - event_weights_[j]);
      }
    }
  }

  const CoxColumnsArgs& args_;
  const Range columns_;
  const int row_count_;
  Ints keys_[kMaxRowCount], tie_counts_[kMaxRowCount];
  Floats log_hz_[kMaxRowCount], hazards_[kMaxRowCount];  // The hazards are weighted.
  // Each of these is 0 for a censored row, but for the denominator, which is 1.
  Floats event_weights_[kMaxRowCount], mean_weights_[kMaxRowCount], denominators_[kMaxRowCount];
  // The derivative of a row's term in the hazard of a row that survives it, and of one in its
  // group.
  Floats coefficients_[kMaxRowCount], event_coefficients_[kMaxRowCount];
};

// Returns whether this path has computed every column.
inline bool try_short_columns(const LaunchContext& context, const CoxColumnsArgs& args,
                              double column_factor, LossSums* results, const MatrixView& gradient) {
  if (context.disabled_fast_paths & kShortColumns || !ShortColumns::accepts(args)) return false;
  const int64_t row_count = args.outcomes.row_count, column_count = args.outcomes.column_count;
  const int64_t group_count = ceil_div(column_count, ShortColumns::kLaneCount);
  const int64_t group_cost = row_count * (row_count + 32);
  const bool is_parallel =
      Device(context).select_matrix_partition_count(group_count * group_cost) > 1;
  const auto count_failures = [&](int64_t group) -> int {
    const int64_t begin = group * ShortColumns::kLaneCount;
    ShortColumns columns(args, {begin, min(begin + ShortColumns::kLaneCount, column_count)});
    return !columns.try_compute(column_factor, results, gradient);
  };
  return Executor(context, is_parallel ? context.thread_count : 1)
             .reduce<int>(group_count, group_cost, count_failures) == 0;
}

}  // namespace survext::SURVEXT_TARGET
