// The entry points of the grid form, for any Device. api.h describes the four phases, and plan.h,
// accumulate.h, finalize.h and backward.h each implement one.
#pragma once

#include "core/executor.h"
#include "ops/cox/grid/backward.h"
#include "ops/cox/grid/finalize.h"

namespace survext::SURVEXT_TARGET {

// The matrix kernels, defined in cpu.cpp and cuda.cu.
int64_t select_grid_partition_rows(const Device&, const MatrixView&);

template <class T>
void sum_grid_columns(const Device&, const MatrixView& log_hz, const GridSumParams&);

template <class T>
void write_grid_gradient(const Device&, const MatrixView& log_hz, const GridGradientParams&,
                         const MatrixView& grad);

inline int64_t get_cox_grid_state_bytes(int64_t row_count, int64_t segment_capacity) {
  return get_workspace_bytes<CoxGridState>(row_count, segment_capacity);
}

inline CoxGridState view_grid_state(const PoisonScope& device, const CoxGridArgs& args) {
  return view_layout<CoxGridState>(device, args.state, args.outcomes.row_count,
                                   get_segment_capacity(args));
}

template <class Device>
void run_cox_grid_plan(const LaunchContext& context, const CoxGridArgs& args) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  device.advise_huge_pages(args.state,
                           get_cox_grid_state_bytes(row_count, get_segment_capacity(args)));
  device.advise_huge_pages(args.boundary_log_hz, 2 * row_count * sizeof(double));
  device.run_stage(risk_sets.endpoint_count,
                   BuildGridPlan{args, risk_sets, view_grid_state(device, args),
                                 allocate_array<double>(device, args.column_count)});
}

template <class Device>
void run_cox_grid_accumulate(const LaunchContext& context, const CoxGridArgs& args,
                             const CoxGridChunk& chunk) {
  const Device device(context);
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto state = view_grid_state(device, args);
  const int64_t row_count = chunk.log_hz.row_count;
  const auto sort_buffers =
      allocate_array<uint64_t>(device, is_present(args.outcomes.strata) ? 2 * row_count : 0);
  device.run_stage(row_count, PrepareGridChunk{args, chunk, risk_sets, state, sort_buffers});
  const auto params = allocate_workspace<GridSumParams>(
      device, args, chunk, state, select_grid_partition_rows(device, chunk.log_hz));
  dispatch_float_dtype(chunk.log_hz.dtype, [&](auto element) {
    sum_grid_columns<decltype(element)>(device, chunk.log_hz, params);
  });
  if (params.partition_count > 1) {
    device.run_stage(params.partition_count * args.column_count, MergeGridPartitions{params});
  }
}

template <class Device>
void run_cox_grid_finalize(const LaunchContext& context, const CoxGridArgs& args,
                           const VectorView& loss) {
  const Device device(context);
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto scratch = allocate_workspace<FinalizeGridLoss::Scratch>(
      device, args.outcomes.row_count, is_present(args.outcomes.start));
  device.run_stage(risk_sets.endpoint_count,
                   FinalizeGridLoss{args, risk_sets, view_grid_state(device, args), scratch, loss});
}

template <class Device>
void prepare_grid_gradient(const Device& device, const CoxGridArgs& args,
                           const BoundarySource& source, const GridGradientParams& params,
                           const VectorView& grad_output) {
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  const auto scratch = allocate_workspace<SpanSumScratch>(
      device, row_count, is_present(args.outcomes.start), args.reduction);
  device.run_stage(row_count,
                   PrepareGridGradient{args, source, risk_sets, scratch, params, grad_output});
}

template <class Device>
void dispatch_grid_gradient(const Device& device, const MatrixView& log_hz,
                            const GridGradientParams& params, const MatrixView& grad) {
  dispatch_float_dtype(grad.dtype, [&](auto element) {
    write_grid_gradient<decltype(element)>(device, log_hz, params, grad);
  });
}

template <class Device>
void run_cox_grid_backward(const LaunchContext& context, const CoxGridArgs& args,
                           const CoxGridChunk& chunk, const VectorView& grad_output,
                           const MatrixView& grad) {
  const Device device(context);
  const auto params = allocate_workspace<GridGradientParams>(
      device, args, chunk, view_grid_state(device, args), select_grid_partition_rows(device, grad));
  prepare_grid_gradient(device, args, {chunk.log_hz, false, chunk.log_hz.dtype}, params,
                        grad_output);
  dispatch_grid_gradient(device, chunk.log_hz, params, grad);
}

template <class Device>
void run_cox_grid_prepare_backward(const LaunchContext& context, const CoxGridArgs& args,
                                   const CoxGridRows& rows, const VectorView& grad_output,
                                   double* gradient_summary) {
  const Device device(context);
  const MatrixView boundary_log_hz{
      args.boundary_log_hz + 2 * rows.first_row, rows.row_count, 2, 2, 1, Dtype::float64};
  const GridGradientParams params(gradient_summary, args, {boundary_log_hz, rows.first_row},
                                  view_grid_state(device, args), /*partition_rows=*/1);
  prepare_grid_gradient(device, args, {boundary_log_hz, true, rows.dtype}, params, grad_output);
}

template <class Device>
void run_cox_grid_write_gradient(const LaunchContext& context, const CoxGridArgs& args,
                                 const CoxGridChunk& chunk, double* gradient_summary,
                                 const MatrixView& grad) {
  const Device device(context);
  const GridGradientParams params(gradient_summary, args, chunk, view_grid_state(device, args),
                                  select_grid_partition_rows(device, grad));
  dispatch_grid_gradient(device, chunk.log_hz, params, grad);
}

template <class Device>
constexpr CoxGridEntryPoints kCoxGridEntryPoints{
    get_cox_grid_state_bytes,           run_cox_grid_plan<Device>,
    run_cox_grid_accumulate<Device>,    run_cox_grid_finalize<Device>,
    run_cox_grid_backward<Device>,      run_cox_grid_prepare_backward<Device>,
    run_cox_grid_write_gradient<Device>};

}  // namespace survext::SURVEXT_TARGET
