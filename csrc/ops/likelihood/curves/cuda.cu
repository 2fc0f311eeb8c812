// The CUDA row pass of the survival curves, for a log_hz with any strides.
//
// A subwarp takes one item at a time, and keeps its hazards and cumulative integrals in shared
// memory, or in global scratch if they do not fit. Consecutive lanes load consecutive columns and
// store consecutive times. In between, each lane sums its own chunk of consecutive cells.

#include "backends/cuda/device.cuh"
#include "ops/likelihood/curves/common.h"

namespace survext::SURVEXT_TARGET {

template <class opmath_t, class Time>
struct WriteCurves {
  static constexpr int kMinBlocksPerSm = get_min_blocks_per_sm(sizeof(opmath_t) == 8);
  static constexpr int kBatch = 8;  // The columns that a lane loads before it uses the first.

  CurveArgs args;
  SharedSegments shared;
  double* global_scratch;  // Null if shared memory is used.
  int32_t scratch_length;  // Of one subwarp, in doubles.
  int threads_per_item;

  SURVEXT_INLINE int get_subwarp_lane() const { return threadIdx.x & (threads_per_item - 1); }

  SURVEXT_INLINE void operator()() const {
    const int subwarp_count = blockDim.x / threads_per_item,
              subwarp = threadIdx.x / threads_per_item;
    const int64_t item_count = count_items(args),
                  first_subwarp = int64_t{blockIdx.x} * subwarp_count;
    double* const cumulative = global_scratch
                                   ? global_scratch + (first_subwarp + subwarp) * scratch_length
                                   : &get_shared_memory<double>() + subwarp * scratch_length;
    opmath_t* const hazards = reinterpret_cast<opmath_t*>(cumulative + args.grid.column_count + 2);
    if (get_subwarp_lane() == 0) {
      cumulative[0] = hazards[args.log_hz.matrix.column_count] = 0;
      cumulative[args.grid.column_count + 1] = kInfinity;
    }
    // Every lane takes part in the shuffles, so a subwarp without an item reads the last one.
    for (int64_t first = first_subwarp; first < item_count; first += gridDim.x * subwarp_count) {
      const ItemIndex index =
          split_item_index(min(first + subwarp, item_count - 1), args.outcome_count);
      compute_hazards(index, hazards);
      RowSegments<Time> row{};
      if (!shared.cells || !shared.shares_entry) row = {args, index.row};
      __syncwarp();
      accumulate_cells(row, hazards, cumulative);
      __syncwarp();
      if (first + subwarp < item_count) write_survival(index, row, hazards, cumulative);
      __syncwarp();
    }
  }

  // Step 1 of common.h.
  SURVEXT_INLINE void compute_hazards(ItemIndex index, opmath_t* hazards) const {
    if constexpr (sizeof(opmath_t) == 4) {
      const Dtype dtype = args.log_hz.matrix.dtype;
      if (dtype == Dtype::bfloat16) return compute_typed_hazards<BFloat16>(index, hazards);
      if (dtype == Dtype::float16) return compute_typed_hazards<Float16>(index, hazards);
    }
    compute_typed_hazards<opmath_t>(index, hazards);
  }

  template <class T>
  SURVEXT_INLINE void compute_typed_hazards(ItemIndex index, opmath_t* hazards) const {
    const MatrixView& matrix = args.log_hz.matrix;
    const T* const input = static_cast<const T*>(matrix.data) + get_item_offset(args.log_hz, index);
    const int32_t column_count = matrix.column_count;
#pragma unroll 1
    for (int32_t begin = get_subwarp_lane(); begin < column_count;
         begin += kBatch * threads_per_item) {
      T log_hz[kBatch] = {};
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        const int32_t k = begin + u * threads_per_item;
        if (k < column_count) log_hz[u] = input[k * matrix.column_stride];
      }
      SURVEXT_UNROLL
      for (int u = 0; u < kBatch; ++u) {
        const int32_t k = begin + u * threads_per_item;
        if (k < column_count)
          hazards[k] = compute_hazard<opmath_t>(args.model, to_opmath(log_hz[u]));
      }
    }
  }

  // Step 2 of common.h.
  SURVEXT_INLINE void accumulate_cells(const RowSegments<Time>& row, const opmath_t* hazards,
                                       double* cumulative) const {
    const int32_t point_count = args.grid.column_count, lane = get_subwarp_lane();
    // With an odd length, the lanes access different banks of shared memory.
    const int32_t chunk_length = (point_count + threads_per_item - 1) / threads_per_item | 1;
    const int32_t begin = lane * chunk_length, end = min(begin + chunk_length, point_count);
    const int32_t last_unshared_cell = shared.get_last_unshared_cell(row);
    double sum = 0;
#pragma unroll 1
    for (int32_t k = begin; k < end; ++k) {
      const Segment segment =
          shared.cells && k > last_unshared_cell ? shared.cells[k] : row.make_cell_segment(k);
      cumulative[k + 1] = sum += segment.integrate([=](int32_t j) -> double { return hazards[j]; });
    }
    // The chunks are added in order. The rounding of a tree could make the sums decrease.
    double offset = 0;
    for (int source = 0; source + 1 < threads_per_item; ++source) {
      const double chunk_sum = shuffle(sum, get_lane_index() - lane + source);
      if (source < lane) offset += chunk_sum;
    }
    for (int32_t k = begin; k < end; ++k) cumulative[k + 1] += offset;
  }

  // Step 3 of common.h.
  SURVEXT_INLINE void write_survival(ItemIndex index, const RowSegments<Time>& row,
                                     const opmath_t* hazards, const double* cumulative) const {
    const MatrixView& matrix = args.survival.matrix;
    opmath_t* const output =
        static_cast<opmath_t*>(matrix.data) + get_item_offset(args.survival, index);
    const opmath_t factor = args.factor ? *args.factor : 1;
    const int32_t time_count = matrix.column_count,
                  last_unshared_cell = shared.get_last_unshared_cell(row);
#pragma unroll 1
    for (int32_t t = get_subwarp_lane(); t < time_count; t += threads_per_item) {
      Segment segment{0, 0, -1, 0, 0};
      if (shared.finals) segment = shared.finals[t];
      if (segment.cell <= last_unshared_cell)
        segment = row.make_final_segment(get_element<Time>(args.times, t));
      const opmath_t integral =
          segment.integrate_from_entry([=](int32_t k) -> double { return hazards[k]; },
                                       [=](int32_t k) { return cumulative[k]; });
      output[t * matrix.column_stride] = factor * math::exp(-integral);
    }
  }
};

template <class opmath_t, class Time>
void write_curves(const Device& device, const CurveArgs& args, const SharedSegments& shared) {
  constexpr int64_t kMaxSharedBytes = 48 << 10;
  const int64_t column_count = args.log_hz.matrix.column_count;
  const int64_t width = max(column_count, args.survival.matrix.column_count);
  int threads_per_item = 1;
  while (threads_per_item < kWarpSize &&
         2 * threads_per_item * tuning::kCurveColumnsPerLane <= width) {
    threads_per_item *= 2;
  }
  const int32_t scratch_length =
      (args.grid.column_count + 2 + ceil_div((column_count + 1) * sizeof(opmath_t), 8)) | 1;
  const auto get_block_bytes = [=](int thread_count) -> int64_t {
    return thread_count / threads_per_item * scratch_length * sizeof(double);
  };
  int thread_count = kBlockThreads;
  while (thread_count > kWarpSize && get_block_bytes(thread_count) > kMaxSharedBytes)
    thread_count /= 2;
  const int64_t block_bytes = get_block_bytes(thread_count);
  const bool fits = block_bytes <= kMaxSharedBytes;
  const int64_t block_count =
      min<int64_t>(ceil_div(count_items(args), thread_count / threads_per_item),
                   (fits ? tuning::kLikelihoodBlocksPerSm : 4) * device.get_sm_count());
  double* const global_scratch =
      fits ? nullptr : allocate_array<double>(device, block_count * block_bytes / 8).data;
  device.launch(
      block_count, fits ? block_bytes : 0,
      WriteCurves<opmath_t, Time>{args, shared, global_scratch, scratch_length, threads_per_item},
      thread_count);
}

template <>
const CurveEntryPoints& get_entry_points() {
  return kCurveEntryPoints<Device>;
}

}  // namespace survext::SURVEXT_TARGET
