// A block holds some columns of a tile's items, with each column contiguous.
#pragma once

#include "ops/likelihood/tile_cpu.h"

namespace survext::SURVEXT_TARGET {

// The most columns that a block holds.
constexpr int kBlockColumns = 32;

template <class opmath_t>
using ColumnBlock = TileArray<opmath_t>[kBlockColumns];

// Transposes kRowCount rows of kColumnCount elements, between a matrix and a ColumnBlock. Each 16
// bytes of a vector hold one square TransposeTile, because shuffles within 16 bytes are the
// fastest.
template <class Real>
class BlockTranspose {
 public:
  static constexpr int kColumnCount = TransposeTile<Real>::kSize;
  static constexpr int kRowCount = kVectorBytes > 16 ? 2 * kColumnCount : kColumnCount;

  static SURVEXT_INLINE void load_rows(const Real* rows, int64_t row_stride, Real* columns) {
    V vectors[kColumnCount];
    SURVEXT_UNROLL
    for (int j = 0; j < kColumnCount; ++j) {
      const Real* const row = rows + j * row_stride;
#ifdef __AVX2__
      const auto low = _mm256_castps128_ps256(load_bytes<__m128>(row));
      vectors[j] =
          V(_mm256_insertf128_ps(low, load_bytes<__m128>(row + kColumnCount * row_stride), 1));
#else
      vectors[j] = load_bytes<V>(row);
#endif
    }
    transpose(vectors);
    SURVEXT_UNROLL
    for (int k = 0; k < kColumnCount; ++k) memcpy(columns + k * kTileItems, vectors + k, sizeof(V));
  }

  // Writes the rows in ascending order, so each may overlap the next.
  static SURVEXT_INLINE void store_rows(Real* rows, int64_t row_stride, const Real* columns) {
    V vectors[kColumnCount];
    SURVEXT_UNROLL
    for (int k = 0; k < kColumnCount; ++k) vectors[k] = load_bytes<V>(columns + k * kTileItems);
    transpose(vectors);
    SURVEXT_UNROLL
    for (int j = 0; j < kColumnCount; ++j) memcpy(rows + j * row_stride, vectors + j, 16);
#ifdef __AVX2__
    SURVEXT_UNROLL
    for (int j = 0; j < kColumnCount; ++j) {
      const __m128 high = _mm256_extractf128_ps(__m256(vectors[j]), 1);
      memcpy(rows + (kColumnCount + j) * row_stride, &high, 16);
    }
#endif
  }

 private:
  using V = Vector<Real, kRowCount>;

  template <int kFirstLane, size_t... kLane>
  static SURVEXT_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
    constexpr int kSize = kColumnCount;
    return V{(kLane % 2 ? b : a)[kLane / kSize * kSize + kFirstLane + kLane % kSize / 2]...};
  }

  static SURVEXT_INLINE void transpose(V (&vectors)[kColumnCount]) {
    constexpr auto lanes = std::make_index_sequence<kRowCount>();
    constexpr int kHalf = kColumnCount / 2;
    SURVEXT_UNROLL
    for (int width = 1; width < kColumnCount; width *= 2) {
      V next[kColumnCount];
      SURVEXT_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        next[2 * i] = interleave<0>(vectors[i], vectors[i + kHalf], lanes);
        next[2 * i + 1] = interleave<kHalf>(vectors[i], vectors[i + kHalf], lanes);
      }
      SURVEXT_UNROLL
      for (int i = 0; i < kColumnCount; ++i) vectors[i] = next[i];
    }
  }
};

// Copies some columns of a tile's items from `matrices` to `block`, or back if kIsStore.
template <class T, bool kIsStore, class opmath_t = opmath_type<T>>
__attribute__((noinline)) void copy_column_block(const OutcomeMatrices& matrices,
                                                 int64_t outcome_count, Range items, Range columns,
                                                 ColumnBlock<opmath_t>& block) {
  using Transpose = BlockTranspose<opmath_t>;
  constexpr int kLaneCount = kLanes<opmath_t>;
  const int64_t row_stride = matrices.matrix.row_stride, stride = matrices.matrix.column_stride;
  const int count = get_size(items), width = get_size(columns);
  T* const data = static_cast<T*>(matrices.matrix.data) + columns.begin * stride;
  const auto copy_element = [](T& element, opmath_t& value) {
    if constexpr (kIsStore) element = from_opmath<T>(value);
    else value = to_opmath(element);
  };
  // The last vector overlaps the one before it. Requires length >= kLaneCount.
  const auto copy_contiguous = [](T* elements, opmath_t* values, int length) {
    for (int next = 0; next < length; next += kLaneCount) {
      const int i = min(next, length - kLaneCount);
      if constexpr (kIsStore) store(elements + i, load(values + i));
      else store(values + i, load(elements + i));
    }
  };
  // Requires count > kLaneCount. A row of fewer than kColumnCount elements is accessed together
  // with the start of the next one, so such rows must be dense, and the last is copied separately.
  const auto transpose_rows = [&](opmath_t* rows, int64_t distance) {
    const bool is_short = width < Transpose::kColumnCount;
    const int row_count = count - is_short;
    for (int next_column = 0; next_column < width; next_column += Transpose::kColumnCount) {
      const int k = max(min(next_column, width - Transpose::kColumnCount), 0);
      for (int next = 0; next < row_count; next += Transpose::kRowCount) {
        const int i = min(next, row_count - Transpose::kRowCount);
        if (kIsStore) Transpose::store_rows(rows + i * distance + k, distance, block[k] + i);
        else Transpose::load_rows(rows + i * distance + k, distance, block[k] + i);
      }
    }
    for (int k = 0; is_short && k < width; ++k) {
      if (kIsStore) rows[row_count * distance + k] = block[k][row_count];
      else block[k][row_count] = rows[row_count * distance + k];
    }
  };

  if (outcome_count == 1 && count > kLaneCount) {
    T* const first = data + items.begin * row_stride;
    if (row_stride == 1) {
      for (int k = 0; k < width; ++k) copy_contiguous(first + k * stride, block[k], count);
      return;
    }
    const bool is_dense = stride == 1 && row_stride == width;
    if constexpr (std::is_same_v<T, opmath_t>) {
      if (is_dense || (stride == 1 && width >= Transpose::kColumnCount)) {
        return transpose_rows(first, row_stride);
      }
    } else if (is_dense) {
      opmath_t converted[kTileItems * kBlockColumns];
      if (!kIsStore) copy_contiguous(first, converted, count * width);
      transpose_rows(converted, width);
      if (kIsStore) copy_contiguous(first, converted, count * width);
      return;
    }
  }
  for_each_row_segment(items, outcome_count, [&](int i, ItemIndex index, int length) {
    T* const first = data + get_item_offset(matrices, index);
    if (matrices.outcome_stride == 1 && length >= kLaneCount) {
      for (int k = 0; k < width; ++k) {
        // The same row's next tile, which the hardware prefetcher cannot follow in each column.
        if (!kIsStore) prefetch_bytes(first + k * stride + length, 0, length * sizeof(T));
        copy_contiguous(first + k * stride, block[k] + i, length);
      }
      return;
    }
    for (int j = 0; j < length; ++j) {
      T* const elements = first + j * matrices.outcome_stride;
#pragma GCC unroll 2
      for (int k = 0; k < width; ++k) copy_element(elements[k * stride], block[k][i + j]);
    }
  });
}

// Transposes the per-row grids of a tile, which have at most kBlockColumns points. The padding
// repeats the first grid. An int64 grid is copied as the bits of doubles.
template <class Real>
void load_grid_block(const MatrixView& grids, Range rows, ColumnBlock<Real>& block) {
  copy_column_block<Real, false>({grids, 0}, 1, rows, {0, grids.column_count}, block);
  for (int i = get_size(rows); i < get_padded_size(rows); ++i) {
    for (int k = 0; k < grids.column_count; ++k) block[k][i] = block[k][0];
  }
}

// Prefetches the next tile of a narrow, contiguous array, a part at a time. A block is copied in a
// burst that the hardware prefetcher cannot supply, while memory is idle during the arithmetic.
class NextTilePrefetcher {
 public:
  NextTilePrefetcher(const OutcomeMatrices& matrices, int64_t outcome_count)
      : data_(static_cast<const char*>(matrices.matrix.data)) {
    const MatrixView& matrix = matrices.matrix;
    if (matrix.column_count <= kBlockColumns && outcome_count <= kTilePadding &&
        matrix.column_stride == outcome_count &&
        matrix.row_stride == matrix.column_count * outcome_count) {
      item_bytes_ = matrix.column_count * get_element_size(matrix.dtype);
    }
  }

  // Prefetches the `count` items that are one tile after those from `first_item` on.
  SURVEXT_INLINE void prefetch_items(int64_t first_item, int count) const {
    const char* const first = data_ + (first_item + kTileItems) * item_bytes_;
#pragma GCC unroll 1
    for (const char *line = first, *end = first + count * item_bytes_; line < end; line += 128) {
      prefetch(line);
      prefetch(line + 64);
    }
  }

 private:
  const char* data_;
  int item_bytes_ = 0;  // 0 for any other layout.
};

}  // namespace survext::SURVEXT_TARGET
