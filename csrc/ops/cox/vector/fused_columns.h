// The vector form for many outcomes on the CPU, when the loss is a scalar.
//
// The risk sets and states of all the columns would be 15 times the size of log_hz, and would pass
// through main memory twice. Instead, a thread runs the sort, the forward pass and the backward
// pass of one column in its own scratch, which stays in the cache. Only the gradient is saved, and
// the backward pass multiplies it by grad_output.
#pragma once

#include "ops/cox/vector/columns.h"
#include "ops/cox/vector/short_columns.h"
#include "risk_sets/cpu.h"

namespace survext::SURVEXT_TARGET {

// Writes factor * source. An element of 0 stays 0 even if `factor` is not finite, as the gradient
// of a row that is in no risk set must.
struct ScaleColumn {
  VectorView source, destination;
  int64_t row_count;
  double factor;

  SURVEXT_INLINE void operator()(Executor& executor) const {
    const auto scale = [&](auto tag) {
      executor.parallel_for(row_count, [*this](int64_t row) {
        const double value = read(decltype(tag)::specialize(source), row);
        write(decltype(tag)::specialize(destination), row,
              select_or_zero(value != 0, factor * value));
      });
    };
    if (source.dtype == Dtype::float32 && destination.dtype == Dtype::float32) {
      scale(StaticDtype<Dtype::float32>{});
    } else {
      scale(DynamicDtype{});
    }
  }
};

// Calls body(worker_device, worker, range of columns) for each worker, as Device::run_batch would
// divide the columns.
template <class Body>
void run_workers(const LaunchContext& context, int64_t size, int64_t column_count, Body body) {
  const int worker_count = Device(context).get_worker_count(size, column_count);
  LaunchContext worker_context = context;
  if (worker_count > 1) worker_context.thread_count = 1;
  run_partitions(worker_count, context.thread_count, [&](int worker) {
    body(Device(worker_context), worker, get_partition_range(column_count, worker, worker_count));
  });
}

struct FusedColumnScratch {
  RiskSets risk_sets;
  CoxState state;
  RiskSetSumScratch forward;
  SpanSumScratch backward;

  FusedColumnScratch(Arena& arena, int64_t row_count, bool has_start)
      : risk_sets(arena, row_count, has_start),
        state(arena, row_count),
        forward(arena, row_count, has_start),
        backward(arena, row_count, has_start, Reduction::sum) {}
};

// Writes each column's reduced loss and status, and `column_factor` times its gradient.
inline void compute_each_column(const LaunchContext& context, const CoxColumnsArgs& args,
                                double column_factor, LossSums* results,
                                const MatrixView& saved_gradient) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count, column_count = args.outcomes.column_count;
  const bool has_start = is_present(args.outcomes.start), builds_risk_sets = !args.risk_sets.data;
  const int64_t size = get_endpoint_count(row_count, has_start);
  RiskSetColumns columns{args.outcomes, {}, {}};
  if (builds_risk_sets) columns = prepare_risk_set_columns(device, args.outcomes);
  else columns.outcomes.weight = gather_columns(device, args.outcomes.weight);
  const MatrixView log_hz = gather_columns(device, args.log_hz);
  const BlockArray scratches = allocate_layouts<FusedColumnScratch>(
      device, device.get_worker_count(size, column_count), row_count, has_start);

  const auto run_worker = [&](const Device& worker_device, int worker, Range range) {
    const auto scratch =
        view_layout_at<FusedColumnScratch>(scratches, worker, row_count, has_start);
    const CoxVectorArgs shared_args{{{}, nullptr, nullptr, args.efron, args.reduction}, {}};
    CoxVectorForward forward{shared_args, scratch.risk_sets, scratch.state, scratch.forward, {}};
    CoxVectorBackward backward{shared_args,
                               scratch.risk_sets,
                               scratch.state,
                               scratch.backward,
                               {&column_factor, 0, Dtype::float64},
                               {}};
    for (int64_t column = range.begin; column < range.end; ++column) {
      // A contiguous copy of the log hazards, which the backward stage overwrites row by row.
      const VectorView values = get_column(saved_gradient, column);
      forward.args.log_hz = backward.args.log_hz = backward.grad = values;
      forward.args.outcomes = backward.args.outcomes = get_column(columns.outcomes, column);
      forward.loss = {&results[column].terms, 0, Dtype::float64};
      if (builds_risk_sets) {
        build_column_risk_sets(worker_device, columns, column, worker, scratch.risk_sets);
      } else {
        prefetch_next_block(args.risk_sets, column, column_count);
        forward.risk_sets = backward.risk_sets =
            view_risk_sets_at(args.risk_sets, column, args.outcomes);
      }
      worker_device.run_stage(size, ScaleColumn{get_column(log_hz, column), values, row_count, 1});
      worker_device.run_stage(size, forward);
      worker_device.run_stage(row_count, backward);
      results[column].status = scratch.state.header->status;
    }
  };
  run_workers(context, size, column_count, run_worker);
}

inline void run_fused_columns_forward(const LaunchContext& context, const CoxColumnsArgs& args,
                                      const MatrixView& saved_gradient, const VectorView& loss,
                                      int64_t* status) {
  const Device device(context);
  const int64_t column_count = args.outcomes.column_count;
  LossSums* const results = allocate_array<LossSums>(device, column_count);
  const double column_factor = args.reduction == Reduction::sum ? 1 : 1.0 / column_count;
  if (!try_short_columns(context, args, column_factor, results, saved_gradient)) {
    compute_each_column(context, args, column_factor, results, saved_gradient);
  }
  double sum = 0;
  *status = 0;
  for (int64_t column = 0; column < column_count; ++column) {
    sum += results[column].terms;
    *status |= results[column].status;
  }
  write(loss, 0, column_factor * sum);
}

inline void run_fused_columns_backward(const LaunchContext& context,
                                       const MatrixView& saved_gradient,
                                       const VectorView& grad_output, const MatrixView& grad) {
  const Device device(context);
  const double factor = read(grad_output, 0);
  if (factor == 1 && grad.dtype == saved_gradient.dtype) {  // As in loss.backward().
    return device.copy_columns(saved_gradient, grad);
  }
  const MatrixView grad_columns = device.allocate_columns(grad);
  const auto run_worker = [&](const Device& worker_device, int, Range range) {
    for (int64_t column = range.begin; column < range.end; ++column) {
      const ScaleColumn stage{get_column(saved_gradient, column), get_column(grad_columns, column),
                              grad.row_count, factor};
      worker_device.run_stage(grad.row_count, stage);
    }
  };
  run_workers(context, grad.row_count, grad.column_count, run_worker);
  device.copy_columns(grad_columns, grad);
}

}  // namespace survext::SURVEXT_TARGET
