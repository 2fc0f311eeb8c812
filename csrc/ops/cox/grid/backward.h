// The grid form's `backward` phase: the O(n) values from which a matrix kernel writes the gradient
// of a chunk of rows.
//
// An element's gradient is weight * hazard * (the span sum of ops/cox/hazard_gradient.h over the
// event groups of its column for which its row is at risk). In a row's interior columns these are
// all the groups of a segment, which is one stratum in one column, so one factor serves each
// segment. The two boundary elements, in the columns of `start` and `time`, are computed here. If
// the loss is invalid, every element is NaN.
#pragma once

#include "ops/cox/grid/plan.h"
#include "ops/cox/hazard_gradient.h"

namespace survext::SURVEXT_TARGET {

// A segment's span sum is factor * exp(-offset). `offset` is exact in the kernel's opmath_t.
struct SegmentGradient {
  double factor, offset;
};

// They follow the two arrays of n boundary gradients in api.h's `gradient_summary`.
inline SegmentGradient* view_segment_gradients(double* gradient_summary, const CoxGridArgs& args) {
  const int64_t capacity = get_segment_capacity(args);
  const Span<double> pairs{gradient_summary + 2 * args.outcomes.row_count, 2 * capacity};
  return pairs.reuse_as<SegmentGradient>(capacity);
}

// For write_grid_gradient. An interior element gets weight * factor * exp(log_hz - offset) if its
// segment exists and `factor` is not 0. The boundary elements get the values below, of which the
// last takes precedence. Every other element gets get_unused_gradient.
struct GridGradientParams : GridPartitions {
  SegmentGradient* segment_gradients;
  double* first_boundary_gradient;  // Indexed like `grid_rows`; only with `start`.
  double* last_boundary_gradient;   // Indexed like `grid_rows`.

  GridGradientParams(Arena& arena, const CoxGridArgs& args, const CoxGridChunk& chunk,
                     const CoxGridState& state, int64_t partition_rows)
      : GridPartitions(args, chunk, state, partition_rows),
        segment_gradients(arena.allocate<SegmentGradient>(get_segment_capacity(args))),
        first_boundary_gradient(
            arena.allocate<double>(is_present(args.outcomes.start) ? row_count : 0)),
        last_boundary_gradient(arena.allocate<double>(row_count)) {}

  // Views api.h's `gradient_summary`, which has the same arrays for all n rows.
  GridGradientParams(double* gradient_summary, const CoxGridArgs& args, const CoxGridChunk& chunk,
                     const CoxGridState& state, int64_t partition_rows)
      : GridPartitions(args, chunk, state, partition_rows),
        segment_gradients(view_segment_gradients(gradient_summary, args)),
        first_boundary_gradient(gradient_summary + first_row),
        last_boundary_gradient(gradient_summary + args.outcomes.row_count + first_row) {}
};

// Where the boundary elements of the rows are read.
struct BoundarySource {
  MatrixView matrix;  // The rows of log_hz, or of the summary's `boundary_log_hz`.
  bool is_summary;
  Dtype log_hz_dtype;
};

struct PrepareGridGradient {
  CoxArgs args;
  BoundarySource source;
  RiskSets risk_sets;
  SpanSumScratch scratch;
  GridGradientParams params;
  VectorView grad_output;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const CoxGridState state = params.state;
    if (state.cox.header->status & kInvalid) return write_invalid(executor);
    const TermGradient term_gradient(grad_output, args.reduction, state.cox.header);
    const auto is_first_in_segment = [=](int64_t group_index) {
      return state.segments[state.group_segments[group_index]].first_group == group_index;
    };
    dispatch_span_sums<LogScaledValue>(executor, args, risk_sets, state.cox, term_gradient, scratch,
                                       is_first_in_segment, [&](auto sum_span, auto prefetch_span) {
                                         write_segments(executor, sum_span);
                                         write_boundaries(executor, term_gradient, sum_span,
                                                          prefetch_span);
                                       });
  }

  template <class Executor>
  SURVEXT_INLINE void write_invalid(Executor& executor) const {
    executor.parallel_for(params.state.header->segment_count,
                          [output = params.segment_gradients](int64_t i) { output[i] = {0, 0}; });
    executor.parallel_for(
        params.row_count,
        [params = params, has_start = is_present(args.outcomes.start)](int64_t i) {
          params.last_boundary_gradient[i] = kNaN;
          if (has_start) params.first_boundary_gradient[i] = kNaN;
        });
  }

  template <class Executor, class SumSpan>
  SURVEXT_INLINE void write_segments(Executor& executor, SumSpan sum_span) const {
    const Dtype opmath_dtype =
        source.log_hz_dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
    const Segment* const segments = params.state.segments;
    SegmentGradient* const output = params.segment_gradients;
    executor.parallel_for(params.state.header->segment_count, 32, [=](int64_t i) {
      const LogScaledValue sum =
          sum_span(RiskSpan{2 * segments[i].first_group, 2 * segments[i + 1].first_group});
      const double log_magnitude = sum.mantissa == 0 ? 0 : sum.log_scale + log(fabs(sum.mantissa));
      const double offset = round_to_dtype(opmath_dtype, -log_magnitude);
      output[i] = {rescale_to(sum, -offset), offset};
    });
  }

  // The part of a row's span that lies in its first, or its last, boundary column.
  static SURVEXT_INLINE RiskSpan clip_span(const CoxGridState& state, RiskSpan span, int32_t column,
                                           bool is_last) {
    const int32_t group_index = is_last ? (span.exit_slot - 1) >> 1 : span.entry_slot >> 1;
    const Segment* const segment = state.segments + state.group_segments[group_index];
    if (segment->column != column) return {0, 0};
    return {max(span.entry_slot, 2 * segment[0].first_group),
            min(span.exit_slot, 2 * segment[1].first_group)};
  }

  template <class Executor, class SumSpan, class PrefetchSpan>
  SURVEXT_INLINE void write_boundaries(Executor& executor, const TermGradient& term_gradient,
                                       SumSpan sum_span, PrefetchSpan prefetch_span) const {
    const GridGradientParams params = this->params;  // Local copies, for the lambdas to capture.
    const MatrixView log_hz = source.matrix;
    const bool is_summary = source.is_summary;
    const RiskSpan* const spans = risk_sets.spans;
    const auto get_grid_row_ahead = [=](int64_t i) {
      return params.grid_rows[min(i + kPrefetchDistance, params.row_count - 1)];
    };
    for (int is_last = !is_present(args.outcomes.start); is_last < 2; ++is_last) {
      // It holds each element's log hazard between the two callbacks below.
      double* const output =
          is_last ? params.last_boundary_gradient : params.first_boundary_gradient;
      const auto get_boundary_column = [=](const GridRow& grid_row) {
        return is_last ? grid_row.boundary_columns.last : grid_row.boundary_columns.first;
      };
      const auto get_index = [=](const GridRow& grid_row) {
        const int32_t column = is_summary ? is_last : max(get_boundary_column(grid_row), 0);
        return get_flat_index(log_hz, params.get_chunk_row(grid_row), column);
      };
      executor.parallel_for_exp(
          params.row_count,
          [=](int64_t i) {
            const GridRow ahead = get_grid_row_ahead(i);
            prefetch(flatten(log_hz), get_index(ahead));
            prefetch(spans + ahead.row);
            const double value = output[i] = read(flatten(log_hz), get_index(params.grid_rows[i]));
            return value - get_log_scale(value);
          },
          [=](int64_t i, double mantissa) {
            const RiskSpan ahead = spans[get_grid_row_ahead(i).row];
            prefetch_span(ahead);
            prefetch(params.state.group_segments +
                     ((is_last ? ahead.exit_slot : ahead.entry_slot) >> 1));
            const GridRow grid_row = params.grid_rows[i];
            const int32_t column = get_boundary_column(grid_row);
            if (column < 0) return;
            const RiskSpan span = clip_span(params.state, spans[grid_row.row], column, is_last);
            output[i] = span.is_empty()
                            ? 0
                            : compute_log_hz_gradient(
                                  output[i], mantissa, params.get_weight(grid_row), sum_span(span),
                                  select_or_zero(span.is_event(), term_gradient(grid_row.row)));
          });
    }
  }
};

}  // namespace survext::SURVEXT_TARGET
