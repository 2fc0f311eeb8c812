// The CPU's row pass of the full likelihoods, for a log_hz with any strides.
//
// Each thread processes a tile of items at a time. Forward, it makes their plans (plan_cpu.h), sums
// their interiors (matrix_cpu.h), and evaluates their boundaries with one SIMD lane for each item.
// Only the second step depends on the dtype of log_hz, and only the others on the model's formula.

#include "ops/likelihood/common.h"
#include "ops/likelihood/matrix_cpu.h"
#include "ops/likelihood/plan_cpu.h"

namespace survext::SURVEXT_TARGET {
namespace {

bool uses_across_items(const LikelihoodArgs& args) {
  constexpr int kMaxNarrowColumns = 24;
  static_assert(kMaxNarrowColumns <= kBlockColumns);  // Per-row grids have a single outcome.
  return args.outcomes.column_count > 1 || args.log_hz.matrix.column_count <= kMaxNarrowColumns;
}

int select_likelihood_partition_count(const Device& device, const LikelihoodArgs& args) {
  const int64_t column_count = args.log_hz.matrix.column_count;
  const int64_t item_cost = uses_across_items(args) ? 2 + column_count / 2 : 32 + column_count / 4;
  const int64_t work = count_items(args) * (item_cost + 32 * is_present(args.time_upper));
  return min<int64_t>(device.select_matrix_partition_count(work),
                      max<int64_t>(ceil_div(count_items(args), kTilePadding), 1));
}

// Calls `callback(const MatrixPass<opmath_t>&)`. The forward pass gives an empty `grad`.
template <class opmath_t, class Fn>
void dispatch_matrix_pass(const Device& device, const LikelihoodArgs& args,
                          const OutcomeMatrices& grad, int partition_count, Fn callback) {
  const MatrixView& log_hz = args.log_hz.matrix;
  const InteriorWeights<opmath_t> weights(device, args, partition_count);
  const auto dispatch = [&](auto element, auto interior) {
    using Interior = decltype(interior);
    if (uses_across_items(args)) {
      callback(AcrossItems<opmath_t, Interior>(element, args, grad, weights));
    } else {
      callback(AlongRows<decltype(element), Interior>(device, log_hz, grad.matrix, weights,
                                                      partition_count));
    }
  };
  dispatch_element_type<opmath_t>(log_hz.dtype, [&](auto element) {
    if (args.model == HazardModel::discrete) dispatch(element, Softplus{});
    else dispatch(element, WeightedHazard{});
  });
}

// Calls `callback(tile)` for each tile of a partition, after reading its weights.
template <class opmath_t, class Fn>
SURVEXT_INLINE void for_each_tile(const LikelihoodArgs& args,
                                  const LikelihoodState<opmath_t>& state, int partition,
                                  int partition_count, Fn callback) {
  // Partitions begin at multiples of kTilePadding, so that only the state's padding is overrun.
  static_assert(kTilePadding <= LikelihoodState<opmath_t>::kPadding);
  const int64_t item_count = count_items(args);
  const Range units =
      get_partition_range(ceil_div(item_count, kTilePadding), partition, partition_count);
  const int64_t end = min(units.end * kTilePadding, item_count);
  ItemTile<opmath_t> tile{};
  tile.boundaries = get_boundary_range(args.model, is_present(args.outcomes.start));
  for (double& weight : tile.weights) weight = 1;
  for (int64_t begin = units.begin * kTilePadding; begin < end; begin += kTileItems) {
    tile.select(state, {begin, min(begin + kTileItems, end)});
    if (is_present(args.outcomes.weight)) {
      read_tile_labels(args.outcomes.weight, args.outcomes.column_count, tile.items, tile.weights);
    }
    for (int i = get_size(tile.items); i < get_padded_size(tile.items); ++i) {
      tile.weights[i] = tile.terms[i] = 0;
    }
    callback(tile);
  }
}

// scale_weight for a tile.
template <class opmath_t>
void scale_weights(const LikelihoodArgs& args, const double* outcome_factors,
                   ItemTile<opmath_t>& tile) {
  if (!has_outcome_factors(args)) return;
  for_each_row_segment(tile.items, args.outcomes.column_count,
                       [&](int i, ItemIndex index, int length) {
                         for (int j = 0; j < length; ++j) {
                           tile.weights[i + j] *= outcome_factors[index.outcome + j];
                         }
                       });
}

// Adds the boundaries' part to tile.terms, and saves its derivatives.
template <class Model, bool kHasStart, class opmath_t>
void evaluate_boundaries(const LikelihoodState<opmath_t> state, ItemTile<opmath_t>& tile) {
  using V = Vector<opmath_t>;
  const int64_t first_item = tile.items.begin;
  for (int i = 0, count = get_padded_size(tile.items); i < count; i += kLanes<opmath_t>) {
    BoundaryWeights<V> weights;
    V log_hz[kBoundaryCount], derivatives[kBoundaryCount];
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      weights.integral[j] = load(tile.integral_weights[j] + i);
      weights.event[j % 2] = load(tile.event_weights[j % 2] + i);
      log_hz[j] = load(tile.boundary_values[j] + i);
    }
    const V term =
        Model::template compute_boundary_term<opmath_t>(weights, log_hz, kHasStart, derivatives);
    store(tile.terms + i, load(tile.terms + i) + term);
    SURVEXT_UNROLL
    for (int j = 0; j < kBoundaryCount; ++j) {
      if (!get_boundary_range(Model::kModel, kHasStart).contains(j)) continue;
      store(state.derivatives[j] + first_item + i, derivatives[j]);
    }
  }
}

template <class opmath_t>
LossSums sum_weighted_terms(const ItemTile<opmath_t>& tile) {
  using V = Vector<double>;
  V terms[2] = {}, weights[2] = {};  // Two of each, to overlap the additions.
  for (int i = 0; i < get_padded_size(tile.items); i += 2 * kLanes<double>) {
    SURVEXT_UNROLL
    for (int j = 0; j < 2; ++j) {
      const V weight = load(tile.weights + i + j * kLanes<double>);
      terms[j] += weight * load_converted<V>(tile.terms + i + j * kLanes<double>);
      weights[j] += weight;
    }
  }
  return {sum_lanes<double>(terms[0] + terms[1]), sum_lanes<double>(weights[0] + weights[1]), 0};
}

template <class opmath_t>
__attribute__((noinline)) void sum_terms(const Device& device, const LikelihoodArgs& args,
                                         const LikelihoodState<opmath_t>& state,
                                         const MatrixPass<opmath_t>& matrix_pass,
                                         const VectorView& loss, PartialSums partial) {
  const TilePlanner<opmath_t> planner(device, args);
  int64_t (TilePlanner<opmath_t>::*plan)(ItemTile<opmath_t>&) const;
  void (*evaluate)(LikelihoodState<opmath_t>, ItemTile<opmath_t>&);
  dispatch_model(args.model, [&](auto model) {
    plan = &TilePlanner<opmath_t>::template plan<decltype(model)>;
    evaluate = is_present(args.outcomes.start)
                   ? evaluate_boundaries<decltype(model), true, opmath_t>
                   : evaluate_boundaries<decltype(model), false, opmath_t>;
  });
  run_partitions(partial.count, device.get_thread_count(), [&](int partition) {
    LossSums total;
    for_each_tile(args, state, partition, partial.count, [&](ItemTile<opmath_t>& tile) {
      total.status |= (planner.*plan)(tile);
      matrix_pass.sum_interiors(partition, tile);
      evaluate(state, tile);
      scale_weights(args, state.outcome_factors, tile);
      total = total + sum_weighted_terms(tile);
      if (args.reduction != Reduction::none) return;
      opmath_t* const output = static_cast<opmath_t*>(loss.data) + tile.items.begin;
      for (int i = 0; i < get_size(tile.items); ++i) output[i] = tile.weights[i] * tile.terms[i];
    });
    partial.sums[partition] = total;
  });
}

// compute_term_gradient for a tile.
template <class opmath_t>
void compute_factors(const LikelihoodArgs& args, const LikelihoodState<opmath_t>& state,
                     const MatrixView& grad_output, ItemTile<opmath_t>& tile) {
  const int count = get_size(tile.items);
  scale_weights(args, state.outcome_factors, tile);
  if (args.reduction == Reduction::none) {
    TileArray<double> gradients;
    read_tile_labels(grad_output, args.outcomes.column_count, tile.items, gradients);
    for (int i = 0; i < count; ++i) tile.factors[i] = gradients[i] * tile.weights[i];
  } else {
    const double gradient = state.header->term_factor * read(flatten(grad_output), 0);
    for (int i = 0; i < count; ++i) tile.factors[i] = gradient * tile.weights[i];
  }
}

template <class opmath_t>
__attribute__((noinline)) void write_gradients(const Device& device, const LikelihoodArgs& args,
                                               const LikelihoodState<opmath_t>& state,
                                               const MatrixPass<opmath_t>& matrix_pass,
                                               const MatrixView& grad_output, int partition_count) {
  using V = Vector<opmath_t>;
  run_partitions(partition_count, device.get_thread_count(), [&](int partition) {
    for_each_tile(args, state, partition, partition_count, [&](ItemTile<opmath_t>& tile) {
      compute_factors(args, state, grad_output, tile);
      for (int j = tile.boundaries.begin; j < tile.boundaries.end; ++j) {
        const opmath_t* const derivatives = state.derivatives[j] + tile.items.begin;
        for (int i = 0, count = get_size(tile.items); i < count; i += kLanes<opmath_t>) {
          const V derivative = load(derivatives + i);
          store(tile.boundary_values[j] + i,
                derivative == 0 ? V{} : load(tile.factors + i) * derivative);
        }
      }
      matrix_pass.write_gradients(partition, tile);
    });
  });
}

}  // namespace

template <class opmath_t>
PartialSums sum_likelihood_terms(const Device& device, const LikelihoodArgs& args,
                                 const LikelihoodState<opmath_t>& state, const VectorView& loss) {
  const PartialSums partial =
      allocate_partial_sums(device, select_likelihood_partition_count(device, args));
  dispatch_matrix_pass<opmath_t>(device, args, {}, partial.count,
                                 [&](const MatrixPass<opmath_t>& matrix_pass) {
                                   sum_terms(device, args, state, matrix_pass, loss, partial);
                                 });
  return partial;
}

template <class opmath_t>
void write_likelihood_gradient(const Device& device, const LikelihoodArgs& args,
                               const LikelihoodState<opmath_t>& state,
                               const MatrixView& grad_output, const OutcomeMatrices& grad) {
  const MatrixView elements{grad.matrix.data, count_items(args), grad.matrix.column_count, 0, 0,
                            grad.matrix.dtype};
  if (state.header->status & kInvalid) {
    return dispatch_element_type<opmath_t>(
        elements.dtype, [&](auto element) { fill_with_nan<decltype(element)>(elements); });
  }
  device.advise_huge_pages(
      elements.data, elements.row_count * elements.column_count * get_element_size(elements.dtype));
  const int partition_count = select_likelihood_partition_count(device, args);
  dispatch_matrix_pass<opmath_t>(
      device, args, grad, partition_count, [&](const MatrixPass<opmath_t>& matrix_pass) {
        write_gradients(device, args, state, matrix_pass, grad_output, partition_count);
      });
}

template <>
const LikelihoodEntryPoints& get_entry_points() {
  return kLikelihoodEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
