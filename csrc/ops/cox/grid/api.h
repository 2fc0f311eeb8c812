// The Cox loss in grid form: log_hz[j, k] is the log hazard of row j from eval_time[k] until
// eval_time[k + 1]. Column 0 also applies before the grid, and the last column after it. O(nK).
// ops/cox/api.h describes `loss`, `grad_output` and `grad`.
//
// The (n, K) matrix is passed in chunks of consecutive rows, so it need not exist all at once, or
// in one process. The phases, in order:
//
//   plan                once; reads only the outcomes and the grid
//   accumulate(chunk)   once for each chunk; the chunks must not overlap
//   finalize            once, when the summary covers every row; reads no log_hz; writes the loss
//   backward(chunk)     for any chunk that was passed to `accumulate` with this state
//
// `backward` costs O(n) besides its chunk's O(rows * K). For many chunks, it is split in two:
//
//   prepare_backward(rows)   once, in O(n); reads the summary, and writes `gradient_summary`
//   write_gradient(chunk)    for any accumulated chunk within those rows
//
// The summary is the two arrays `boundary_log_hz` and `interior_sums`. `plan` fills them with zeros
// and `accumulate` adds to them. Processes that share the rows each call `plan`, accumulate their
// own chunks, and sum their summaries before `finalize`.
//
// `accumulate` and `write_gradient` cost O((rows + 1) * K), whatever n is.
#pragma once

#include "ops/cox/api.h"

namespace survext {

// A segment is the event groups of one stratum in one column. The segment capacity is n with
// strata, and K without.
struct CoxGridArgs : CoxArgs {
  VectorView eval_time;  // (K,), finite and strictly increasing
  int64_t column_count;  // K, from 1 to 2^22
  // The summary, which `backward` does not use.
  double* boundary_log_hz;  // (n, 2): each row's log hazards at its `start` and at its `time`
  double* interior_sums;    // (segment capacity, 2): sums of hazards, as (mantissa, log scale)
};

struct CoxGridChunk {
  MatrixView log_hz;  // (rows of the chunk, K), floating-point
  int64_t first_row;
};

// The rows of one or more consecutive chunks, all of which were accumulated.
struct CoxGridRows {
  int64_t first_row, row_count;
  Dtype dtype;  // Of their log_hz.
};

// `gradient_summary` is opaque, and has 2 * (n + segment capacity) elements, as the summary has.
struct CoxGridEntryPoints {
  int64_t (*get_state_bytes)(int64_t row_count, int64_t segment_capacity);  // Linear in both.
  void (*plan)(const LaunchContext&, const CoxGridArgs&);
  void (*accumulate)(const LaunchContext&, const CoxGridArgs&, const CoxGridChunk&);
  void (*finalize)(const LaunchContext&, const CoxGridArgs&, const VectorView& loss);
  void (*backward)(const LaunchContext&, const CoxGridArgs&, const CoxGridChunk&,
                   const VectorView& grad_output, const MatrixView& grad);
  void (*prepare_backward)(const LaunchContext&, const CoxGridArgs&, const CoxGridRows&,
                           const VectorView& grad_output, double* gradient_summary);
  void (*write_gradient)(const LaunchContext&, const CoxGridArgs&, const CoxGridChunk&,
                         double* gradient_summary, const MatrixView& grad);
};

}  // namespace survext
