// The CUDA row pass of the full likelihoods, for a log_hz with any strides. common.h describes
// interior and boundary columns.
//
// Forward, each block writes the sum of its items' terms. Backward, an interior element gets the
// derivative of the element formula, a boundary element gets a saved derivative, and every other
// element gets 0.

#include "backends/cuda/gradient_writer.cuh"
#include "ops/likelihood/common.h"

namespace survext::SURVEXT_TARGET {

// Each lane makes the plan and computes the boundary term of one item. A subwarp of
// `threads_per_item` lanes then sums the interior of each item in turn. With kLoadsVectors it loads
// aligned vectors and takes any weights from shared memory. Otherwise it loads single elements, and
// computes their weights from the item's grid.
template <class T, class Model, bool kLoadsVectors>
struct SumLikelihoodTerms {
  using opmath_t = opmath_type<T>;
  using Interior = typename Model::Interior;
  using Columns = InteriorColumns<int32_t>;
  static constexpr int kMinBlocksPerSm = get_min_blocks_per_sm(sizeof(T) == 8 || !kLoadsVectors);
  static constexpr int kBatch = tuning::kLikelihoodVectorsInFlight;

  struct Shared {
    ValueStorage warp_values[kBlockWarps];
    SURVEXT_INLINE opmath_t* get_weights() { return reinterpret_cast<opmath_t*>(this + 1); }
  };

  LikelihoodArgs args;
  LikelihoodState<opmath_t> state;
  VectorView loss;
  PartialSums partial;
  int threads_per_item;
  int items_per_warp;  // In each iteration; a multiple of the number of subwarps.

  SURVEXT_INLINE void operator()() const {
    Shared& shared = get_shared_memory<Shared>();
    if constexpr (kLoadsVectors && Interior::kHasWeights) {
      for (int32_t k = threadIdx.x; k + 1 < args.log_hz.matrix.column_count; k += kBlockThreads) {
        shared.get_weights()[k] =
            RowGrid{args.grid, 0}.get_interior_weight<opmath_t>(Model::kModel, k);
      }
      __syncthreads();
    }
    const int64_t item_count = count_items(args),
                  warp = blockIdx.x * kBlockWarps + get_warp_index();
    LossSums sums;
    for (int64_t first = warp * items_per_warp; first < item_count;
         first += gridDim.x * kBlockWarps * items_per_warp) {
      const bool has_item =
          get_lane_index() < items_per_warp && first + get_lane_index() < item_count;
      const int64_t i = has_item ? first + get_lane_index() : first;
      const ItemIndex index = split_item_index(i, args.outcomes.column_count);
      Columns interior{0, kInactiveEnd};
      double term = 0, weight = 0;
      if (has_item) {
        const Item item = read_item(args, Model::kModel, index);
        const ItemPlan plan = make_item_plan<Model>(args, index.row, item);
        sums.status |= item.outcome.status;
        weight = scale_weight(args, state.outcome_factors, index, item.outcome.weight);
        interior = plan.columns;
        term = evaluate_boundaries(i, index, plan);
      }
      if (kLoadsVectors) term += trim_to_vectors(index, interior);
      term += sum_interiors(index, interior);
      if (!has_item) continue;
      if (checks_row_grids() && interior.end != kInactiveEnd) {
        // An unsorted grid has made the term NaN, so only then does the lane read all of it.
        sums.status |= RowGrid{args.grid, index.row}.visit([=](auto grid) {
          return term != term ? grid.check_points() : grid.check_end_points();
        });
      }
      if (args.reduction == Reduction::none) get_element<opmath_t>(loss, i) = weight * term;
      sums = sums + LossSums{weight * term, weight, 0};
    }
    const LossSums total = block_exclusive_scan(warp_reduce(sums), shared.warp_values).total;
    if (threadIdx.x == 0) partial.sums[blockIdx.x] = total;
  }

  SURVEXT_INLINE bool checks_row_grids() const {
    return !kLoadsVectors && Model::kModel == HazardModel::flexible && has_per_row_grids(args);
  }

  SURVEXT_INLINE int64_t get_stride() const { return args.log_hz.matrix.column_stride; }

  SURVEXT_INLINE const T* get_data(ItemIndex index) const {
    return static_cast<const T*>(args.log_hz.matrix.data) + get_item_offset(args.log_hz, index);
  }

  SURVEXT_INLINE opmath_t compute_element(int32_t k, opmath_t log_hz) const {
    const opmath_t weight =
        Interior::kHasWeights ? get_shared_memory<Shared>().get_weights()[k] : 1;
    return Interior::template compute_value<opmath_t>(weight, log_hz);
  }

  // Shrinks `columns` to a sequence of aligned vectors, and returns the sum over the up to three
  // columns that it removes from each end.
  SURVEXT_INLINE opmath_t trim_to_vectors(ItemIndex index, Columns& columns) const {
    const int32_t begin = columns.begin, end = columns.end;
    if (begin >= end) return 0;
    const T* const data = get_data(index);
    const uint32_t element_index =
        get_stride() == 1 ? reinterpret_cast<uintptr_t>(data + begin) / sizeof(T) : begin;
    columns.begin = min<int32_t>(begin + (0 - element_index) % kVecSize, end);
    columns.end = end - (end - columns.begin) % kVecSize;
    constexpr int kMaxTrimmed = kVecSize - 1;
    const auto get_column = [=](int j) {
      return j < kMaxTrimmed ? begin + j : end + j - 2 * kMaxTrimmed;
    };
    const auto is_trimmed = [&](int j) {
      return j < kMaxTrimmed ? get_column(j) < columns.begin : get_column(j) >= columns.end;
    };
    T eta[2 * kMaxTrimmed] = {};
    SURVEXT_UNROLL
    for (int j = 0; j < 2 * kMaxTrimmed; ++j) {
      if (is_trimmed(j)) eta[j] = data[get_column(j) * get_stride()];
    }
    opmath_t sum = 0;
    SURVEXT_UNROLL
    for (int j = 0; j < 2 * kMaxTrimmed; ++j) {
      if (is_trimmed(j)) sum += compute_element(get_column(j), to_opmath(eta[j]));
    }
    return sum;
  }

  // Returns to each lane the sum over its own item's `lane_columns`.
  SURVEXT_INLINE double sum_interiors(ItemIndex lane_index, Columns lane_columns) const {
    const int subwarp_count = kWarpSize / threads_per_item;
    const int subwarp = get_lane_index() / threads_per_item;
    double result = 0;
#pragma unroll 1
    for (int first_lane = 0; first_lane < items_per_warp; first_lane += subwarp_count) {
      const Columns columns = shuffle(lane_columns, first_lane + subwarp);
      const ItemIndex index = shuffle(lane_index, first_lane + subwarp);
      double sum = 0;
      if (columns.end != kInactiveEnd) {
        if constexpr (!kLoadsVectors) sum = sum_elements(index, columns);
        else if (get_stride() == 1) sum = sum_vectors<true>(get_data(index), columns);
        else sum = sum_vectors<false>(get_data(index), columns);
      }
      for (int distance = threads_per_item / 2; distance > 0; distance /= 2) {
        sum += shuffle(sum, get_lane_index() ^ distance);
      }
      sum = shuffle(sum, (get_lane_index() - first_lane) * threads_per_item);
      if (get_lane_index() >= first_lane && get_lane_index() < first_lane + subwarp_count) {
        result = sum;
      }
    }
    return result;
  }

  template <bool kContiguous>
  SURVEXT_INLINE double sum_vectors(const T* data, Columns columns) const {
    const int64_t stride = kContiguous ? 1 : get_stride();
    const int32_t column_step = threads_per_item * kVecSize;
    // If consecutive items are contiguous, loads are coalesced only if all lanes share a column.
    const int32_t origin = kContiguous ? columns.begin : 0;
    double sum = 0;
#pragma unroll 1
    for (int32_t begin = origin + (threadIdx.x & (threads_per_item - 1)) * kVecSize;
         begin < columns.end; begin += kBatch * column_step) {
      const auto is_interior = [&](int32_t k) {
        return (kContiguous || k >= columns.begin) && k < columns.end;
      };
      AlignedVector<T> eta[kBatch] = {};
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        const int32_t k = begin + u * column_step;
        if (!is_interior(k)) continue;
        if constexpr (kContiguous) {
          eta[u] = AlignedVector<T>::load(data + k);
        } else {
          SURVEXT_UNROLL
          for (int j = 0; j < kVecSize; ++j) eta[u].elements[j] = data[(k + j) * stride];
        }
      }
      opmath_t batch_sum = 0;
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        const int32_t k = begin + u * column_step;
        if (!is_interior(k)) continue;
        SURVEXT_UNROLL
        for (int j = 0; j < kVecSize; ++j) batch_sum += compute_element(k + j, eta[u][j]);
      }
      sum += batch_sum;
    }
    return sum;
  }

  // Returns NaN if the item has its own grid and that is not strictly increasing.
  SURVEXT_INLINE double sum_elements(ItemIndex index, Columns columns) const {
    const RowGrid grid{args.grid, index.row};
    const T* const data = get_data(index);
    const int32_t end = checks_row_grids() ? grid.get_size() - 1 : columns.end;
    double sum = 0;
#pragma unroll 1
    for (int32_t begin =
             (checks_row_grids() ? 0 : columns.begin) + (threadIdx.x & (threads_per_item - 1));
         begin < end; begin += kBatch * threads_per_item) {
      const auto get_column = [&](int u) { return min(begin + u * threads_per_item, end - 1); };
      const auto is_interior = [&](int u) {
        const int32_t k = begin + u * threads_per_item;
        return k >= columns.begin && k < columns.end;
      };
      T eta[kBatch] = {};
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        if (is_interior(u)) eta[u] = data[get_column(u) * get_stride()];
      }
      opmath_t weights[kBatch];
      bool is_sorted = true;
      grid.visit([&](auto points) {
        SURVEXT_UNROLL
        for (int u = 0; u < kBatch; ++u) {
          weights[u] = compute_interior_weight<opmath_t>(Model::kModel, points, get_column(u));
          if (checks_row_grids()) is_sorted &= points.is_increasing_at(get_column(u) + 1);
        }
      });
      opmath_t batch_sum = is_sorted ? 0 : static_cast<opmath_t>(kNaN);
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        if (!is_interior(u)) continue;
        batch_sum += Interior::template compute_value<opmath_t>(weights[u], to_opmath(eta[u]));
      }
      sum += batch_sum;
    }
    return sum;
  }

  // Also saves the item's state.
  SURVEXT_INLINE opmath_t evaluate_boundaries(int64_t i, ItemIndex index,
                                              const ItemPlan& plan) const {
    const bool has_start = state.interior_begin != nullptr;
    const BoundaryRange boundaries = get_boundary_range(Model::kModel, has_start);
    const T* const data = get_data(index);
    BoundaryWeights<opmath_t> weights;
    opmath_t eta[kBoundaryCount], derivatives[kBoundaryCount];
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      const int32_t k = plan.columns.get_boundary_column(j);
      const bool exists = boundaries.contains(j) && k >= 0 && k < args.log_hz.matrix.column_count;
      eta[j] = exists ? to_opmath(data[k * get_stride()]) : 0;
      weights.integral[j] = plan.weights.integral[j];
      weights.event[j % 2] = plan.weights.event[j % 2];
    }
    const opmath_t term =
        Model::template compute_boundary_term<opmath_t>(weights, eta, has_start, derivatives);
    if (has_start) state.interior_begin[i] = plan.columns.begin;
    state.interior_end[i] = plan.columns.end;
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      if (boundaries.contains(j)) state.derivatives[j][i] = derivatives[j];
    }
    return term;
  }
};

// Whether consecutive lanes should take consecutive items, because those are contiguous.
inline bool has_contiguous_items(const OutcomeMatrices& matrices, int64_t outcome_count) {
  if (outcome_count == 1) return is_transposed(matrices.matrix);
  return matrices.outcome_stride == 1 && outcome_count >= 2 * kVecSize;
}

// Returns a power of two, which leaves each lane at least `columns_per_lane` columns.
inline int select_threads_per_item(const OutcomeMatrices& matrices, int64_t outcome_count,
                                   int columns_per_lane) {
  if (has_contiguous_items(matrices, outcome_count)) return 1;
  const int64_t column_count = matrices.matrix.column_count;
  int size = 1;
  while (size < kWarpSize && size * 2 * columns_per_lane <= column_count) size *= 2;
  return column_count > 4 * kVecSize ? max(size, 2) : size;
}

template <class opmath_t>
PartialSums sum_likelihood_terms(const Device& device, const LikelihoodArgs& args,
                                 const LikelihoodState<opmath_t>& state, const VectorView& loss) {
  const int64_t item_count = count_items(args);
  const int threads_per_item = select_threads_per_item(
      args.log_hz, args.outcomes.column_count, kVecSize * tuning::kLikelihoodVectorsPerLane);
  // For a small batch each warp takes fewer items, so that every SM has work.
  int items_per_warp = kWarpSize / threads_per_item;
  while (items_per_warp < kWarpSize && item_count / items_per_warp > 64 * device.get_sm_count()) {
    items_per_warp *= 2;
  }
  const PartialSums partial = allocate_partial_sums(
      device, min<int64_t>(ceil_div(item_count, kBlockWarps * items_per_warp),
                           tuning::kLikelihoodBlocksPerSm * device.get_sm_count()));
  const auto launch = [&](auto element, auto model, auto loads_vectors, int64_t table_bytes) {
    using Kernel =
        SumLikelihoodTerms<decltype(element), decltype(model), decltype(loads_vectors)::value>;
    device.launch(partial.count, sizeof(typename Kernel::Shared) + table_bytes,
                  Kernel{args, state, loss, partial, threads_per_item, items_per_warp});
  };
  const int64_t table_bytes = args.log_hz.matrix.column_count * sizeof(opmath_t);
  dispatch_element_type<opmath_t>(args.log_hz.matrix.dtype, [&](auto element) {
    dispatch_model(args.model, [&](auto model) {
      if constexpr (!decltype(model)::Interior::kHasWeights) {
        launch(element, model, std::true_type{}, 0);
      } else if (!has_per_row_grids(args) && table_bytes <= 40 << 10) {
        launch(element, model, std::true_type{}, table_bytes);
      } else {
        launch(element, model, std::false_type{}, 0);
      }
    });
  });
  return partial;
}

// The GradientOp of gradient_writer.cuh, whose rows are items. It tests the model at run time, so
// that the writer's many kernels are compiled once.
template <class opmath_t>
struct LikelihoodGradientOp {
  static constexpr bool kPermutesRows = false, kReadsGlobalMemory = false;

  struct alignas(16) RowData {
    InteriorColumns<int32_t> columns;
    opmath_t factor, boundary_gradient[kBoundaryCount];
  };

  struct ColumnData {
    int32_t index;
    opmath_t weight;
  };

  LikelihoodArgs args;
  LikelihoodState<opmath_t> state;
  MatrixView grad_output;

  SURVEXT_INLINE opmath_t load_unused_gradient() const { return get_unused_gradient(state.header); }

  SURVEXT_INLINE RowData load_item(int64_t i, ItemIndex index) const {
    const opmath_t factor =
        compute_term_gradient(args, state.header, state.outcome_factors, grad_output, index);
    RowData row{state.get_columns(i), factor, {}};
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      const opmath_t derivative = state.get_derivative(i, j);
      row.boundary_gradient[j] = derivative == 0 ? load_unused_gradient() : factor * derivative;
    }
    return row;
  }

  SURVEXT_INLINE RowData load_row(int32_t row) const { return load_item(row, {row, 0}); }

  SURVEXT_INLINE ColumnData load_column(int32_t k, int32_t row = 0) const {
    if (args.model == HazardModel::discrete || k + 1 == args.log_hz.matrix.column_count) {
      return {k, 1};
    }
    return {k, RowGrid{args.grid, row}.get_interior_weight<opmath_t>(args.model, k)};
  }

  static SURVEXT_INLINE bool needs_log_hz(const RowData& row, const ColumnData& column) {
    return (column.index >= row.columns.begin) & (column.index < row.columns.end);
  }

  SURVEXT_INLINE opmath_t compute(const RowData& row, const ColumnData& column, opmath_t eta,
                                  opmath_t unused_gradient) const {
    const opmath_t derivative = args.model == HazardModel::discrete
                                    ? Softplus::compute_derivative(column.weight, eta)
                                    : WeightedHazard::compute_derivative(column.weight, eta);
    opmath_t value =
        needs_log_hz(row, column) & (derivative != 0) ? row.factor * derivative : unused_gradient;
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      value = column.index == row.columns.get_boundary_column(j) ? row.boundary_gradient[j] : value;
    }
    return value;
  }
};

// Writes the gradient for many outcomes or per-row grids, which gradient_writer.cuh cannot
// describe. Each item has `threads_per_item` lanes, on consecutive columns.
template <class T>
struct WriteItemGradients {
  using opmath_t = opmath_type<T>;
  using GradientOp = LikelihoodGradientOp<opmath_t>;
  static constexpr int kMinBlocksPerSm = get_min_blocks_per_sm(sizeof(T) == 8);
  static constexpr int kBatch = 4;  // The columns that a lane loads before it uses the first.

  GradientOp gradient_op;
  OutcomeMatrices grad;
  int threads_per_item;

  SURVEXT_INLINE void operator()() const {
    const LikelihoodArgs& args = gradient_op.args;
    const int64_t i =
        int64_t{blockIdx.x} * (kBlockThreads / threads_per_item) + threadIdx.x / threads_per_item;
    if (i >= count_items(args)) return;
    const ItemIndex index = split_item_index(i, args.outcomes.column_count);
    const typename GradientOp::RowData row = gradient_op.load_item(i, index);
    const opmath_t unused_gradient = gradient_op.load_unused_gradient();
    const T* const input =
        static_cast<const T*>(args.log_hz.matrix.data) + get_item_offset(args.log_hz, index);
    T* const output = static_cast<T*>(grad.matrix.data) + get_item_offset(grad, index);
    const int32_t column_count = grad.matrix.column_count;
#pragma unroll 1
    for (int32_t begin = threadIdx.x & (threads_per_item - 1); begin < column_count;
         begin += kBatch * threads_per_item) {
      typename GradientOp::ColumnData columns[kBatch];
      T eta[kBatch] = {};
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        const int32_t k = begin + u * threads_per_item;
        columns[u] = {k, 0};
        if (!GradientOp::needs_log_hz(row, columns[u])) continue;
        eta[u] = input[k * args.log_hz.matrix.column_stride];
        columns[u] = gradient_op.load_column(k, index.row);
      }
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        if (columns[u].index >= column_count) continue;
        output[columns[u].index * grad.matrix.column_stride] = from_opmath<T>(
            gradient_op.compute(row, columns[u], to_opmath(eta[u]), unused_gradient));
      }
    }
  }
};

template <class opmath_t>
void write_likelihood_gradient(const Device& device, const LikelihoodArgs& args,
                               const LikelihoodState<opmath_t>& state,
                               const MatrixView& grad_output, const OutcomeMatrices& grad) {
  const LikelihoodGradientOp<opmath_t> gradient_op{args, state, grad_output};
  dispatch_element_type<opmath_t>(grad.matrix.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.outcomes.column_count == 1 && !has_per_row_grids(args)) {
      return write_gradient<T>(device, args.log_hz.matrix, gradient_op, grad.matrix);
    }
    const int threads_per_item =
        select_threads_per_item(grad, args.outcomes.column_count, WriteItemGradients<T>::kBatch);
    device.launch(ceil_div(count_items(args), kBlockThreads / threads_per_item), 0,
                  WriteItemGradients<T>{gradient_op, grad, threads_per_item});
  });
}

template <>
const LikelihoodEntryPoints& get_entry_points() {
  return kLikelihoodEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
