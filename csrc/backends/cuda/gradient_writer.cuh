// The kernel that writes the whole gradient of an (n, K) matrix `log_hz`, in one pass. Each element
// of the gradient is a function of the same element of `log_hz`, of its row, and of its column.
// A loss supplies that function as a GradientOp with these members:
//
//   RowData, ColumnData              Plain data, loaded once for many elements.
//   load_row(i), load_column(k)      Return them.
//   needs_log_hz(row, column)        Whether the element of `log_hz` must be read.
//   compute(row, column, eta, unused_gradient)
//                                    The gradient. `eta` is arbitrary unless needs_log_hz is true.
//                                    It may modify `column`, to cache a lookup.
//   load_unused_gradient()           The gradient of an element that the loss ignores: 0, or NaN.
//   kReadsGlobalMemory               Whether `compute` loads data, and so needs more registers.
//   kPermutesRows                    Whether load_row(i) describes matrix row `RowData::index`.
//
// The inner dimension is the one that is contiguous in the gradient, and the outer is the other. A
// block caches the data of a range of outer indices in shared memory. A thread keeps the data of
// kWidth inner indices in registers, and iterates over the outer ones. If the inner dimension is
// short, a block has several thread groups, on consecutive outer indices, so that a warp's accesses
// are contiguous. With kPermutesRows the rows are always outer, so a transposed matrix is slow.
#pragma once

#include <algorithm>

#include "backends/cuda/aligned_vector.cuh"
#include "backends/cuda/device.cuh"

namespace survext::SURVEXT_TARGET {

template <class T, class GradientOp, bool kTransposed, int kWidth>
struct WriteGradient {
  using opmath_t = opmath_type<T>;
  using RowData = typename GradientOp::RowData;
  using ColumnData = typename GradientOp::ColumnData;
  using OuterData = std::conditional_t<kTransposed, ColumnData, RowData>;
  using InnerData = std::conditional_t<kTransposed, RowData, ColumnData>;

  static constexpr int kMinBlocksPerSm = get_min_blocks_per_sm(
      sizeof(T) == 8 || GradientOp::kReadsGlobalMemory || kWidth * sizeof(InnerData) >= 128);
  static constexpr int kFloat64ElementsInFlight = GradientOp::kReadsGlobalMemory ? 4 : 8;
  static constexpr int kElementsInFlight =
      sizeof(T) == 8 ? kFloat64ElementsInFlight : tuning::kGradientElementsInFlight;
  // The outer indices that a thread loads before it uses the first.
  static constexpr int kBatch =
      std::min(tuning::kGradientElementsInFlight / 2, kElementsInFlight / kWidth);
  static constexpr int kMaxOuterPerBlock = (32 << 10) / sizeof(OuterData);

  MatrixView log_hz, grad;  // (outer, inner)
  GradientOp gradient_op;
  int32_t inner_tile_count;  // The blocks that the inner dimension is divided among.
  int32_t threads_per_group, group_count, outer_per_block;

  static void launch(const Device& device, const MatrixView& log_hz, const GradientOp& gradient_op,
                     const MatrixView& grad) {
    const int64_t vector_count = grad.column_count / kWidth;
    const int32_t tile_count = ceil_div(vector_count, kBlockThreads);
    const int32_t threads_per_group =
        tile_count == 1 ? vector_count : round_up_to_warps(ceil_div(vector_count, tile_count));
    const int32_t group_count =
        min<int32_t>(kBlockThreads / threads_per_group, kMaxOuterPerBlock / kBatch);
    const int64_t outer_per_batch = group_count * kBatch;
    // More batches per block amortize its setup, as long as every SM still gets enough blocks.
    const int64_t batch_count = tile_count * ceil_div(grad.row_count, outer_per_batch) /
                                (tuning::kGradientBlocksPerSm * device.get_sm_count());
    const int64_t max_batch_count = min<int64_t>(8, kMaxOuterPerBlock / outer_per_batch);
    const int32_t outer_per_block =
        outer_per_batch * max<int64_t>(1, min(batch_count, max_batch_count));
    const WriteGradient kernel{
        log_hz, grad, gradient_op, tile_count, threads_per_group, group_count, outer_per_block};
    device.launch(tile_count * ceil_div(grad.row_count, outer_per_block),
                  outer_per_block * sizeof(OuterData), kernel,
                  round_up_to_warps(group_count * threads_per_group));
  }

  SURVEXT_INLINE void operator()() const {
    const int32_t first_outer = blockIdx.x / inner_tile_count * outer_per_block;
    const int32_t outer_count = min<int32_t>(outer_per_block, grad.row_count - first_outer);
    const int32_t group = threadIdx.x / threads_per_group;
    const int32_t inner_index =
        (blockIdx.x % inner_tile_count * threads_per_group + threadIdx.x % threads_per_group) *
        kWidth;
    const bool is_active = group < group_count && inner_index < grad.column_count;

    OuterData* const outer_data = &get_shared_memory<OuterData>();
    for (int32_t i = threadIdx.x; i < outer_count; i += blockDim.x)
      outer_data[i] = load_data<OuterData>(first_outer + i);
    InnerData inner_data[kWidth];
    SURVEXT_UNROLL
    for (int j = 0; j < kWidth; ++j)
      inner_data[j] = load_data<InnerData>(is_active ? inner_index + j : 0);
    const opmath_t unused_gradient = gradient_op.load_unused_gradient();
    __syncthreads();
    if (!is_active) return;

    const int32_t origin = GradientOp::kPermutesRows ? 0 : first_outer + group;
    Cursor<const T> input{get_row_pointer<T>(log_hz, origin) + inner_index * log_hz.column_stride,
                          outer_data + group};
    Cursor<T> output{get_row_pointer<T>(grad, origin) + inner_index * grad.column_stride,
                     outer_data + group};
    const auto process_batch = [&](auto batch_size) {
      AlignedVector<T, kWidth> vectors[decltype(batch_size)::value] = {};
      SURVEXT_UNROLL
      for (auto& vector : vectors) {
        const OuterData outer = *input.outer;
        bool is_needed = false;
        SURVEXT_UNROLL
        for (const InnerData& inner : inner_data)
          is_needed |=
              GradientOp::needs_log_hz(select_row(outer, inner), select_column(outer, inner));
        const T* const address = input.get_and_advance(group_count, log_hz.row_stride);
        if (is_needed) vector = AlignedVector<T, kWidth>::load(address);
      }
      SURVEXT_UNROLL
      for (const auto& vector : vectors) {
        OuterData outer = *output.outer;
        AlignedVector<T, kWidth> result;
        SURVEXT_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          result.elements[j] = from_opmath<T>(
              gradient_op.compute(select_row(outer, inner_data[j]),
                                  select_column(outer, inner_data[j]), vector[j], unused_gradient));
        }
        result.store(output.get_and_advance(group_count, grad.row_stride));
      }
    };
    int32_t remaining = (outer_count - group + group_count - 1) / group_count;
#pragma unroll 1
    for (; remaining >= kBatch; remaining -= kBatch)
      process_batch(std::integral_constant<int, kBatch>{});
#pragma unroll 1
    for (; remaining > 0; --remaining) process_batch(std::integral_constant<int, 1>{});
  }

 private:
  // A thread's address at its next outer index, and that index's data.
  template <class Element>
  struct Cursor {
    Element* address;
    const OuterData* outer;

    SURVEXT_INLINE Element* get_and_advance(int32_t outer_step, int64_t outer_stride) {
      Element* current = address;
      if constexpr (GradientOp::kPermutesRows) current += outer->index * outer_stride;
      else advance(address, outer_step * outer_stride);
      outer += outer_step;
      return current;
    }
  };

  static int64_t round_up_to_warps(int64_t thread_count) {
    return ceil_div(thread_count, kWarpSize) * kWarpSize;
  }

  template <class Data>
  SURVEXT_INLINE Data load_data(int32_t index) const {
    if constexpr (std::is_same_v<Data, RowData>) return gradient_op.load_row(index);
    else return gradient_op.load_column(index);
  }

  template <class Outer, class Inner>
  static SURVEXT_INLINE auto& select_row(Outer& outer, Inner& inner) {
    if constexpr (kTransposed) return inner;
    else return outer;
  }

  template <class Outer, class Inner>
  static SURVEXT_INLINE auto& select_column(Outer& outer, Inner& inner) {
    return select_row(inner, outer);
  }
};

// Launches WriteGradient with the widest vectors that both matrices are aligned for.
template <class T, bool kTransposed, int kWidth = sizeof(T) == 8 ? 2 : 4, class GradientOp>
void dispatch_vector_width(const Device& device, const MatrixView& log_hz,
                           const GradientOp& gradient_op, const MatrixView& grad) {
  if constexpr (kWidth > 1) {
    if (!has_aligned_rows<T, kWidth>(log_hz) || !has_aligned_rows<T, kWidth>(grad))
      return dispatch_vector_width<T, kTransposed, kWidth / 2>(device, log_hz, gradient_op, grad);
  }
  WriteGradient<T, GradientOp, kTransposed, kWidth>::launch(device, log_hz, gradient_op, grad);
}

template <class T, class GradientOp>
void write_gradient(const Device& device, const MatrixView& log_hz, const GradientOp& gradient_op,
                    const MatrixView& grad) {
  if (grad.row_count == 0) return;
  if constexpr (!GradientOp::kPermutesRows) {
    if (is_transposed(grad))
      return dispatch_vector_width<T, true>(device, transpose(log_hz), gradient_op,
                                            transpose(grad));
  }
  dispatch_vector_width<T, false>(device, log_hz, gradient_op, grad);
}

}  // namespace survext::SURVEXT_TARGET
