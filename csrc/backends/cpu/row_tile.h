// Gives the matrix kernels up to kTileRows rows of a matrix at a time, with contiguous columns,
// whatever the matrix's strides. Rows that are already contiguous are used in place. Others are
// copied through a buffer, of which each partition has one.
#pragma once

#include "backends/cpu/device.h"
#include "backends/cpu/strided_copy.h"
#include "core/views.h"

namespace survext::SURVEXT_TARGET {

constexpr int kTileRows = 32;

inline Range get_tile_rows(int64_t tile_index, int64_t row_count) {
  return {tile_index * kTileRows, min((tile_index + 1) * kTileRows, row_count)};
}

// A SIMD load or store may continue past the end of a row, but not past `end`. A kernel that stores
// so must write its rows in ascending order.
template <class T>
struct RowTile {
  T* data;
  int64_t stride;
  T* end;

  T* get_row(int64_t i) const { return data + i * stride; }
};

// Prefetches the first 16 cache lines of a range. The hardware prefetcher does not follow reads
// that stop at a different column in each row.
SURVEXT_INLINE void prefetch_bytes(const void* base, int64_t begin, int64_t end) {
  end = min(end, begin + 16 * 64);
  for (int64_t i = begin; i < end; i += 64) prefetch(static_cast<const char*>(base) + i);
}

template <class T>
class RowTileBuffer {
 public:
  // A matrix that is written must be dense.
  RowTileBuffer(const Device& device, const MatrixView& matrix, int partition_count)
      : matrix_(matrix),
        is_in_place_(matrix.column_stride == 1 || matrix.column_count == 1),
        // The padding keeps rows whose length is a power of two in different cache sets.
        stride_(matrix.column_count + 64 / sizeof(T)),
        capacity_(min<int64_t>(kTileRows, matrix.row_count) * stride_),
        buffers_(is_in_place_ ? nullptr
                              : allocate_array<T>(device, partition_count * capacity_).data) {}

  void prefetch_row(int64_t row, int64_t begin_column, int64_t end_column) const {
    if (!is_in_place_) return;
    prefetch_bytes(get_row_pointer<T>(matrix_, row), begin_column * sizeof(T),
                   end_column * int64_t{sizeof(T)});
  }

  RowTile<T> read(int partition, Range rows) const {
    const RowTile<T> tile = get_output_tile(partition, rows);
    if (!is_in_place_) {
      copy_strided<T>(get_row_pointer<T>(matrix_, rows.begin), matrix_.column_stride,
                      matrix_.row_stride, tile.data, 1, stride_, matrix_.column_count,
                      rows.end - rows.begin);
    }
    return tile;
  }

  // Returns uninitialized memory for `rows`, which reaches the matrix through write_back.
  RowTile<T> get_output_tile(int partition, Range rows) const {
    if (!is_in_place_) {
      return {buffers_ + partition * capacity_, stride_, buffers_ + (partition + 1) * capacity_};
    }
    return {get_row_pointer<T>(matrix_, rows.begin), matrix_.row_stride,
            get_row_pointer<T>(matrix_, rows.end - 1) + matrix_.column_count};
  }

  void write_back(const RowTile<T>& tile, Range rows) const {
    if (is_in_place_) return;
    copy_strided<T>(tile.data, 1, stride_, get_row_pointer<T>(matrix_, rows.begin),
                    matrix_.column_stride, matrix_.row_stride, matrix_.column_count,
                    rows.end - rows.begin);
  }

  // `gather` and `scatter` are `read` and `write_back` for the rows get_row(i), i < count, in any
  // order. Consecutive rows are much faster to copy.
  template <class GetRow>
  RowTile<T> gather(int partition, int count, bool is_consecutive, GetRow get_row) const {
    if (is_in_place_) return get_output_tile(partition, {0, matrix_.row_count});
    if (is_consecutive) return read(partition, {get_row(0), get_row(0) + count});
    const RowTile<T> tile = get_output_tile(partition, {});
    for (int i = 0; i < count; ++i) {
      copy_strided<T>(get_row_pointer<T>(matrix_, get_row(i)), matrix_.column_stride, 0,
                      tile.get_row(i), 1, 0, matrix_.column_count, 1);
    }
    return tile;
  }

  // The address of row = get_row(i) in a tile from `gather`, or in an output tile of all the rows.
  T* get_gathered_row(const RowTile<T>& tile, int i, int64_t row) const {
    return tile.get_row(is_in_place_ ? row : i);
  }

  template <class GetRow>
  void scatter(const RowTile<T>& tile, int count, bool is_consecutive, GetRow get_row) const {
    if (is_consecutive) return write_back(tile, {get_row(0), get_row(0) + count});
    for (int i = 0; i < count; ++i) {
      write_back({tile.get_row(i), stride_, tile.end}, {get_row(i), get_row(i) + 1});
    }
  }

 private:
  MatrixView matrix_;
  bool is_in_place_;
  int64_t stride_, capacity_;
  T* buffers_;
};

// A scratch array for each partition, padded to whole SIMD vectors and cache lines.
template <class T>
class PartitionArrays {
 public:
  PartitionArrays(const Device& device, int64_t partition_count, int64_t length)
      : stride_(ceil_div(length, 16) * 16),
        data_(allocate_array<T>(device, partition_count * stride_)) {}

  T* operator[](int partition) const { return data_ + partition * stride_; }
  void clear(int partition) const { memset((*this)[partition], 0, stride_ * sizeof(T)); }

 private:
  int64_t stride_;
  T* data_;
};

// `matrix` is dense.
template <class T>
void fill_with_nan(const MatrixView& matrix) {
  T* data = static_cast<T*>(matrix.data);
  const int64_t count = matrix.row_count * matrix.column_count;
  for (int64_t i = 0; i < count; ++i) data[i] = from_opmath<T>(kNaN);
}

}  // namespace survext::SURVEXT_TARGET
