// Assigns the elements of a matrix to threads, for a kernel that reduces each column.
//
// A block takes kColumnCount columns of one partition of the rows, and iterates over tiles of
// kRowCount rows. A thread takes a 4 x 4 fragment of each tile, always in the same columns.
//
// A warp's lanes lie along the dimension that is contiguous in memory: the columns or, with
// kTransposed, the rows. With kAligned, a thread's four elements in that dimension are one aligned
// vector. Otherwise they are 32 elements apart, so that each scalar load is still coalesced.
#pragma once

#include "backends/cuda/aligned_vector.cuh"
#include "backends/cuda/device.cuh"

namespace survext::SURVEXT_TARGET {

constexpr int kFragmentSize = kVecSize;

template <bool kTransposed, bool kAligned>
class Tiling {
 public:
  static constexpr int kThreadsPerColumn = kTransposed ? kWarpSize : kBlockWarps;
  static constexpr int kRowCount = kFragmentSize * kThreadsPerColumn;
  static constexpr int kColumnCount = kFragmentSize * kBlockThreads / kThreadsPerColumn;

  template <class T>
  struct Fragment {
    AlignedVector<T> vectors[kFragmentSize] = {};

    SURVEXT_INLINE opmath_type<T> operator()(int r, int c) const {
      return kTransposed ? vectors[c][r] : vectors[r][c];
    }
  };

  Tiling(const MatrixView& matrix, int64_t partition_count)
      : row_count_(matrix.row_count),
        column_tile_count_(ceil_div(matrix.column_count, kColumnCount)),
        rows_per_partition_(ceil_div(ceil_div(matrix.row_count, partition_count), kRowCount) *
                            kRowCount),
        block_count_(partition_count * column_tile_count_) {}

  int64_t get_block_count() const { return block_count_; }

  // This block's partition of the rows, and its columns.
  SURVEXT_INLINE int32_t get_partition() const { return blockIdx.x / column_tile_count_; }
  SURVEXT_INLINE int32_t get_row_begin() const { return get_partition() * rows_per_partition_; }
  SURVEXT_INLINE int32_t get_row_end() const {
    return min(get_row_begin() + rows_per_partition_, row_count_);
  }
  SURVEXT_INLINE int32_t get_first_column() const {
    return blockIdx.x % column_tile_count_ * kColumnCount;
  }

  // This thread's index among the kThreadsPerColumn threads that have the same columns.
  static SURVEXT_INLINE int get_thread_row() {
    return kTransposed ? get_lane_index() : get_warp_index();
  }

  // The row, within a tile, of row r of a thread's fragment.
  static SURVEXT_INLINE int get_tile_row(int thread_row, int r) {
    return kTransposed ? get_contiguous_index(thread_row, r) : thread_row * kFragmentSize + r;
  }

  // The column, within a tile, of column c of this thread's fragment.
  static SURVEXT_INLINE int get_tile_column(int c) {
    return kTransposed ? get_warp_index() * kFragmentSize + c
                       : get_contiguous_index(get_lane_index(), c);
  }

  // Loads this thread's fragment of the tile that begins at `first_row`. Only vectors that hold an
  // element with `predicate(r, c)` are read, so the predicate must be false outside the matrix.
  template <class T, class Predicate>
  SURVEXT_INLINE Fragment<T> load_fragment(const MatrixView& matrix, int32_t first_row,
                                           Predicate predicate) const {
    const T* origin = get_row_pointer<T>(matrix, first_row + get_tile_row(get_thread_row(), 0)) +
                      (get_first_column() + get_tile_column(0)) * matrix.column_stride;
    const int64_t outer_stride = kTransposed ? matrix.column_stride : matrix.row_stride;
    const int64_t inner_stride = kWarpSize * (kTransposed ? 1 : matrix.column_stride);
    Fragment<T> fragment;
    SURVEXT_UNROLL
    for (int i = 0; i < kFragmentSize; ++i) {
      const auto is_needed = [&](int j) { return kTransposed ? predicate(j, i) : predicate(i, j); };
      if constexpr (kAligned) {
        if (is_needed(0) | is_needed(1) | is_needed(2) | is_needed(3))
          fragment.vectors[i] = AlignedVector<T>::load(origin);
      } else {
        const T* address = origin;
        SURVEXT_UNROLL
        for (int j = 0; j < kFragmentSize; ++j) {
          if (is_needed(j)) fragment.vectors[i].elements[j] = *address;
          advance(address, inner_stride);
        }
      }
      advance(origin, outer_stride);
    }
    return fragment;
  }

 private:
  static SURVEXT_INLINE int get_contiguous_index(int lane, int j) {
    return kAligned ? lane * kFragmentSize + j : j * kWarpSize + lane;
  }

  int32_t row_count_, column_tile_count_, rows_per_partition_;
  int64_t block_count_;
};

// Calls `callback` with the Tiling for the strides and alignment of `matrix`.
template <class T, class Fn>
void dispatch_tiling(const MatrixView& matrix, int64_t partition_count, Fn callback) {
  if (!is_transposed(matrix)) {
    if (has_aligned_rows<T>(matrix)) callback(Tiling<false, true>(matrix, partition_count));
    else callback(Tiling<false, false>(matrix, partition_count));
  } else if (has_aligned_rows<T>(transpose(matrix))) {
    callback(Tiling<true, true>(matrix, partition_count));
  } else {
    callback(Tiling<true, false>(matrix, partition_count));
  }
}

}  // namespace survext::SURVEXT_TARGET
