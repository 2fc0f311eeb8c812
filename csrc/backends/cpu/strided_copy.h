// Copies a block of a matrix between any two pairs of strides. A transposition uses SIMD shuffles.
#pragma once

#include <utility>

#include "backends/cpu/simd.h"

namespace survext::SURVEXT_TARGET {

// A square tile with 16-byte rows, which every instruction set can interleave in one instruction.
template <class T>
struct TransposeTile {
  static constexpr int kSize = 16 / sizeof(T);
  using Bits =
      std::conditional_t<kSize == 2, uint64_t, std::conditional_t<kSize == 4, uint32_t, uint16_t>>;
  using TileRow = Vector<Bits, kSize>;

  template <int kFirstLane, size_t... kLane>
  static SURVEXT_INLINE TileRow interleave(TileRow a, TileRow b, std::index_sequence<kLane...>) {
    return TileRow{(kLane % 2 ? b : a)[kFirstLane + kLane / 2]...};
  }

  static SURVEXT_INLINE void transpose(const T* input, int64_t input_stride, T* output,
                                       int64_t output_stride) {
    constexpr auto lanes = std::make_index_sequence<kSize>();
    TileRow rows[kSize], next_rows[kSize];
    SURVEXT_UNROLL
    for (int i = 0; i < kSize; ++i) rows[i] = load_bytes<TileRow>(input + i * input_stride);
    SURVEXT_UNROLL
    for (int width = 1; width < kSize; width *= 2) {
      SURVEXT_UNROLL
      for (int i = 0; i < kSize / 2; ++i) {
        next_rows[2 * i] = interleave<0>(rows[i], rows[i + kSize / 2], lanes);
        next_rows[2 * i + 1] = interleave<kSize / 2>(rows[i], rows[i + kSize / 2], lanes);
      }
      SURVEXT_UNROLL
      for (int i = 0; i < kSize; ++i) rows[i] = next_rows[i];
    }
    SURVEXT_UNROLL
    for (int i = 0; i < kSize; ++i) {
      memcpy(static_cast<void*>(output + i * output_stride), rows + i, 16);
    }
  }
};

// Not inlined, so that it is compiled once for each T and not once in each kernel.
template <class T>
__attribute__((noinline)) void copy_strided(const T* input, int64_t input_column_stride,
                                            int64_t input_row_stride, T* output,
                                            int64_t output_column_stride, int64_t output_row_stride,
                                            int64_t column_count, int64_t row_count) {
  constexpr int kTileSize = TransposeTile<T>::kSize, kColumnsAhead = 16;
  constexpr int64_t kElementsPerCacheLine = 64 / sizeof(T);
  if (input_column_stride == 0 && output_column_stride == 1) {  // An expanded vector.
    for (int64_t row = 0; row < row_count; ++row) {
      const T value = input[row * input_row_stride];
      for (int64_t k = 0; k < column_count; ++k) output[row * output_row_stride + k] = value;
    }
    return;
  }
  const bool is_input_transposed = input_row_stride == 1 && output_column_stride == 1;
  const bool is_output_transposed = input_column_stride == 1 && output_row_stride == 1;
  for (int64_t begin = 0; begin < column_count; begin += kTileSize) {
    const int64_t end = min(begin + kTileSize, column_count);
    // Prefetches the columns of whichever matrix is not row-major.
    for (int64_t k = begin + kColumnsAhead; k < min(end + kColumnsAhead, column_count); ++k) {
      for (int64_t i = 0; i < row_count + kElementsPerCacheLine - 1; i += kElementsPerCacheLine) {
        const int64_t row = min(i, row_count - 1);
        if (output_column_stride == 1) {
          prefetch(input + k * input_column_stride + row * input_row_stride);
        } else {
          prefetch(output + k * output_column_stride + row * output_row_stride);
        }
      }
    }
    const T* source = input + begin * input_column_stride;
    T* destination = output + begin * output_column_stride;
    const bool uses_tiles =
        end == begin + kTileSize && (is_input_transposed || is_output_transposed);
    int64_t first_row = 0;
    for (; uses_tiles && first_row + kTileSize <= row_count; first_row += kTileSize) {
      TransposeTile<T>::transpose(source + first_row * input_row_stride,
                                  is_input_transposed ? input_column_stride : input_row_stride,
                                  destination + first_row * output_row_stride,
                                  is_input_transposed ? output_row_stride : output_column_stride);
    }
    for (int64_t k = 0; k < end - begin; ++k) {
      for (int64_t row = first_row; row < row_count; ++row) {
        destination[k * output_column_stride + row * output_row_stride] =
            source[k * input_column_stride + row * input_row_stride];
      }
    }
  }
}

}  // namespace survext::SURVEXT_TARGET
