// The vector form for each column of an (n, T) log_hz: the stages of common.h as a batch, and then
// one stage that combines the T losses.
#pragma once

#include "ops/cox/vector/common.h"

namespace survext::SURVEXT_TARGET {

// What the stages of all the columns have in common.
struct CoxColumns : CoxColumnsArgs {
  BlockArray scratch;

  template <class Device>
  CoxColumns(const Device& device, const CoxColumnsArgs& args, const BlockArray& worker_scratch)
      : CoxColumnsArgs(args), scratch(worker_scratch) {
    log_hz = gather_columns(device, log_hz);
    outcomes.weight = gather_columns(device, outcomes.weight);
    prepare_layouts<CoxState>(device, states, outcomes.column_count, outcomes.row_count);
  }

  // A stage reads the risk sets and the state through their views, so the pointers are null.
  SURVEXT_INLINE CoxVectorArgs get_args(int64_t column) const {
    return {{get_column(outcomes, column), nullptr, nullptr, efron, reduction},
            get_column(log_hz, column)};
  }

  SURVEXT_INLINE RiskSets get_risk_sets(int64_t column) const {
    return view_risk_sets_at(risk_sets, column, outcomes);
  }

  SURVEXT_INLINE CoxState get_state(int64_t column) const {
    return view_layout_at<CoxState>(states, column, outcomes.row_count);
  }
};

struct CoxColumnsForward : CoxColumns {
  using Stage = CoxVectorForward;
  MatrixView losses;

  SURVEXT_INLINE Stage get_stage(int64_t column, int worker) const {
    prefetch_next_block(states, column, outcomes.column_count);
    return {get_args(column), get_risk_sets(column), get_state(column),
            view_layout_at<RiskSetSumScratch>(scratch, worker, outcomes.row_count,
                                              is_present(outcomes.start)),
            get_column(losses, column)};
  }
};

struct CoxColumnsBackward : CoxColumns {
  using Stage = CoxVectorBackward;
  MatrixView grad_output, grad;

  SURVEXT_INLINE Stage get_stage(int64_t column, int worker) const {
    prefetch_next_block(states, column, outcomes.column_count);
    return {get_args(column),
            get_risk_sets(column),
            get_state(column),
            view_layout_at<SpanSumScratch>(scratch, worker, outcomes.row_count,
                                           is_present(outcomes.start), reduction),
            get_column(grad_output, column),
            get_column(grad, column)};
  }
};

// Writes `status` and, unless `column_losses` is null, the combined loss. It folds the
// combination's divisor into each column's term_factor, so the backward pass needs no such stage.
struct CombineCoxColumns {
  CoxColumns columns;
  const double* column_losses;
  VectorView loss;
  int64_t* status;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const int64_t column_count = columns.outcomes.column_count;
    const bool divides = column_losses && columns.reduction != Reduction::sum;
    const bool is_pooled = divides && columns.combination == Combination::pooled;
    const LossSums sums = executor.template reduce<LossSums>(column_count, [=](int64_t column) {
      const LossHeader header = *columns.get_state(column).header;
      double weight = 1;
      if (is_pooled) {  // The column's own divisor, which is NaN if it is invalid.
        weight = (columns.get_risk_sets(column).header->event_count > 0) / header.term_factor;
      }
      return LossSums{column_losses ? weight * column_losses[column] : 0, weight, header.status};
    });
    const double factor = divides && sums.weight != 0 ? 1 / sums.weight : 1;
    executor.parallel_for(divides ? column_count : 1, [=](int64_t column) {
      double& term_factor = columns.get_state(column).header->term_factor;
      term_factor = is_pooled ? factor : factor * term_factor;
      if (column > 0) return;
      *status = sums.status;
      if (column_losses) write(loss, 0, factor * sums.terms);
    });
  }
};

struct CopyMatrix {
  MatrixView source, destination;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    for (int64_t column = 0; column < source.column_count; ++column) {
      executor.parallel_for(source.row_count, [from = get_column(source, column),
                                               to = get_column(destination, column)](int64_t row) {
        write(to, row, read(from, row));
      });
    }
  }
};

// The forward pass reads each column in random order. If a tall row-major matrix outgrows a CPU's
// cache, this returns a copy with contiguous columns, of which one at a time fits better.
template <class Device>
MatrixView separate_tall_columns(const LaunchContext& context, const Device& device,
                                 const MatrixView& matrix) {
  if (context.device_kind != DeviceKind::cpu || matrix.row_stride <= 1 ||
      matrix.row_count < (1 << 17)) {
    return matrix;
  }
  const int64_t element_count = matrix.row_count * matrix.column_count;
  const MatrixView copy{device.allocate(element_count * get_element_size(matrix.dtype)),
                        matrix.row_count,
                        matrix.column_count,
                        1,
                        matrix.row_count,
                        matrix.dtype};
  device.run_stage(matrix.row_count, CopyMatrix{matrix, copy});
  return copy;
}

template <class Device>
void run_cox_columns_forward(const LaunchContext& context, const CoxColumnsArgs& args,
                             const MatrixView& loss, int64_t* status) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count, column_count = args.outcomes.column_count;
  const bool has_start = is_present(args.outcomes.start);
  const int64_t size = get_endpoint_count(row_count, has_start);
  const int worker_count = device.get_worker_count(size, column_count);
  CoxColumns columns(
      device, args,
      allocate_layouts<RiskSetSumScratch>(device, worker_count, row_count, has_start));
  columns.log_hz = separate_tall_columns(context, device, columns.log_hz);
  double* column_losses = nullptr;
  if (args.reduction != Reduction::none && args.combination != Combination::separate) {
    column_losses = allocate_array<double>(device, column_count);
    const MatrixView losses{column_losses, 1, column_count, column_count, 1, Dtype::float64};
    device.run_batch(size, column_count, CoxColumnsForward{columns, losses});
  } else {
    const MatrixView losses = device.allocate_columns(loss);
    device.run_batch(size, column_count, CoxColumnsForward{columns, losses});
    device.copy_columns(losses, loss);
  }
  device.run_stage(column_count,
                   CombineCoxColumns{columns, column_losses, get_column(loss, 0), status});
}

template <class Device>
void run_cox_columns_backward(const LaunchContext& context, const CoxColumnsArgs& args,
                              const MatrixView& grad_output, const MatrixView& grad) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count, column_count = args.outcomes.column_count;
  const BlockArray scratch =
      allocate_layouts<SpanSumScratch>(device, device.get_worker_count(row_count, column_count),
                                       row_count, is_present(args.outcomes.start), args.reduction);
  const CoxColumnsBackward batch{CoxColumns(device, args, scratch),
                                 gather_columns(device, grad_output),
                                 device.allocate_columns(grad)};
  device.run_batch(row_count, column_count, batch);
  device.copy_columns(batch.grad, grad);
}

template <class Device>
constexpr CoxVectorEntryPoints kCoxVectorEntryPoints{
    get_cox_vector_state_bytes, run_cox_vector_forward<Device>, run_cox_vector_backward<Device>,
    run_cox_columns_forward<Device>, run_cox_columns_backward<Device>};

}  // namespace survext::SURVEXT_TARGET
