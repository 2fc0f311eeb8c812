// The Weibull loss's row pass on the CPU. It describes a tile of rows in one array for each field,
// and then evaluates the formula on SIMD vectors of rows.

#include "backends/cpu/device.h"
#include "ops/likelihood/tile_cpu.h"
#include "ops/weibull/common.h"

namespace survext::SURVEXT_TARGET {

template <class opmath_t>
class alignas(64) WeibullTile {
 public:
  static constexpr int kSize = 256;

  WeibullTile(int64_t first_row, int64_t row_count)
      : first_row_(first_row), size_(min<int64_t>(kSize, row_count - first_row)) {}

  // Returns the rows' Status bits.
  int32_t describe_rows(const WeibullArgs& args) {
    if (!is_present(args.time_upper)) {
      if (describe_regular_rows<opmath_t>(args)) return 0;
      if (sizeof(opmath_t) == 4 && describe_regular_rows<double>(args)) return 0;
    }
    int32_t status = 0;
    for (int i = 0; i < size_; ++i) {
      const LossSums sums = describe_weibull_row<opmath_t>(
          args, first_row_ + i, [=](int field, double value) { fields_[field][i] = value; });
      weights_[i] = sums.weight;
      status |= sums.status;
    }
    return status;
  }

  __attribute__((noinline)) LossSums sum_terms(const WeibullArgs args,
                                               const WeibullState<opmath_t> state,
                                               const VectorView& loss) {
    const int padded_size = ceil_div(size_, kLanes<opmath_t>) * kLanes<opmath_t>;
    for (int i = size_; i < padded_size; ++i) {
      for (auto& field : fields_) field[i] = 0;
    }
    // Separate loops keep the chains of dependent instructions short, so that they overlap.
    opmath_t shapes[kSize], terms[kSize];
    for (int i = 0; i < size_; i += kLanes<opmath_t>) {
      store(shapes + i, math::exp(load(fields_[kLogShape] + i)));
    }
    for (int i = 0; i < size_; i += kLanes<opmath_t>) {
      const auto term = WeibullFormula<opmath_t, Vector<opmath_t>>::compute_term(
          args, load(shapes + i), [=](int field) { return load(fields_[field] + i); });
      store(terms + i, term.value);
      store(state.scale_derivatives + first_row_ + i, term.scale_derivative);
      store(state.shape_derivatives + first_row_ + i, term.shape_derivative);
    }
    for (int i = size_; i < padded_size; ++i) weights_[i] = terms[i] = 0;
    Vector<double> term_sums{}, weight_sums{};
    for (int i = 0; i < padded_size; i += kLanes<double>) {
      const auto values = load_bytes<Vector<opmath_t, kLanes<double>>>(terms + i);
      term_sums += load(weights_ + i) * __builtin_convertvector(values, Vector<double>);
      weight_sums += load(weights_ + i);
    }
    if (args.reduction == Reduction::none) {
      for (int i = 0; i < size_; ++i) write(loss, first_row_ + i, weights_[i] * terms[i]);
    }
    return {sum_lanes<double>(term_sums), sum_lanes<double>(weight_sums), 0};
  }

 private:
  // The same as describe_weibull_row, in SIMD loops. Returns false unless every row is valid, has a
  // positive time, duration and weight, and has labels that are exact in Real.
  template <class Real>
  __attribute__((noinline)) bool describe_regular_rows(const WeibullArgs& args) {
    const Outcomes& outcomes = args.outcomes;
    const int size = size_;
    const auto read_column = [&](const VectorView& column, auto* output) {
      const MatrixView matrix{column.data, outcomes.row_count, 1, column.stride, 1, column.dtype};
      return read_tile_labels(matrix, 1, {first_row_, first_row_ + size}, output);
    };
    const bool has_start = is_present(outcomes.start), has_weight = is_present(outcomes.weight);
    Real time[kSize], event[kSize], start[kSize];
    if (!read_column(outcomes.time, time) || !read_column(outcomes.event, event) ||
        (has_start && !read_column(outcomes.start, start)) ||
        (has_weight && !read_column(outcomes.weight, weights_))) {
      return false;
    }
    constexpr Real infinity = kInfinity;
    opmath_t(*const exposure)[kSize] = fields_ + kExposure;
    int regular_count = 0;
    for (int i = 0; i < size; ++i) {
      regular_count += (time[i] > 0) & (time[i] < infinity) & is_in_range<opmath_t>(time[i]) &
                       ((event[i] == 0) | (event[i] == 1));
      fields_[kIsExactEvent][i] = event[i];
      exposure[kLogEnd][i] = time[i];
      exposure[kIsUsed][i] = 1;
    }
    for (int i = 0; has_start && i < size; ++i) {
      regular_count -= !((start[i] > -infinity) & (start[i] < time[i]));
      const Real begin = max<Real>(start[i], 0), inverse_end = 1 / time[i];
      exposure[kBeginRatio][i] = begin * inverse_end;
      exposure[kLengthRatio][i] = (time[i] - begin) * inverse_end;
    }
    for (int i = 0; i < size; ++i) {
      if (has_weight) regular_count -= !((weights_[i] > 0) & (weights_[i] < kInfinity));
      else weights_[i] = 1;
    }
    if (regular_count != size) return false;
    for (int i = size; i % kLanes<opmath_t> != 0; ++i) exposure[kLogEnd][i] = 1;
    for (int i = 0; i < size; i += kLanes<opmath_t>) {
      store(exposure[kLogEnd] + i, math::log(load(exposure[kLogEnd] + i)));
    }
    read_parameters(args.log_params);
    return true;
  }

  void read_parameters(const MatrixView& log_params) {
    dispatch_float_dtype(log_params.dtype, [&](auto element) {
      const auto* const __restrict data =
          get_row_pointer<decltype(element)>(log_params, first_row_);
      const auto copy_rows = [&, size = size_](int64_t row_stride, int64_t column_stride,
                                               bool has_shape) {
        SURVEXT_INDEPENDENT
        for (int i = 0; i < size; ++i) {
          fields_[kLogScale][i] = to_opmath(data[i * row_stride]);
          fields_[kLogShape][i] = has_shape ? to_opmath(data[i * row_stride + column_stride]) : 0;
        }
      };
      if constexpr (std::is_same_v<opmath_type<decltype(element)>, opmath_t>) {
        const bool has_shape = log_params.column_count == 2;
        if (has_shape && log_params.row_stride == 2 && log_params.column_stride == 1) {
          copy_rows(2, 1, true);  // Constant strides let the loop vectorize.
        } else {
          copy_rows(log_params.row_stride, log_params.column_stride, has_shape);
        }
      }
    });
  }

  opmath_t fields_[kWeibullFieldCount][kSize];
  double weights_[kSize];
  const int64_t first_row_;
  const int size_;
};

struct WeibullRowPass {
  template <class opmath_t>
  static LossSums run(Executor& executor, const WeibullArgs& args,
                      const WeibullState<opmath_t>& state, const VectorView& loss) {
    using Tile = WeibullTile<opmath_t>;
    const int64_t row_count = args.outcomes.row_count;
    const auto sum_tile = [&](int64_t tile_index) {
      Tile tile(tile_index * Tile::kSize, row_count);
      const int32_t status = tile.describe_rows(args);
      return tile.sum_terms(args, state, loss) + LossSums{0, 0, status};
    };
    return executor.reduce<LossSums>(ceil_div(row_count, Tile::kSize), 4 * Tile::kSize, sum_tile);
  }
};

template <>
const WeibullEntryPoints& get_entry_points() {
  return kWeibullEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
