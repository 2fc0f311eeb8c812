// The CPU processes kTileItems consecutive items at a time, as a structure of arrays.
#pragma once

#include "backends/cpu/row_tile.h"
#include "backends/cpu/vector_batch.h"
#include "ops/likelihood/state.h"

namespace survext::SURVEXT_TARGET {

constexpr int kTileItems = 128;

// Each array of a tile is padded with inactive items to a multiple of this, which suits any target.
constexpr int kTilePadding = 32;

template <class T>
using TileArray = T[kTileItems];

template <class Real>
constexpr Dtype kRealDtype = sizeof(Real) == 4 ? Dtype::float32 : Dtype::float64;

// The vectors that a loop processes together: up to 4, whose elements divide kTilePadding.
template <class Real>
constexpr int kBatchVectors = kTilePadding / kLanes<Real> < 4 ? kTilePadding / kLanes<Real> : 4;

inline int get_size(Range items) { return items.end - items.begin; }
inline int get_padded_size(Range items) {
  return ceil_div(get_size(items), kTilePadding) * kTilePadding;
}

// Prefetches the elements of the tile after the one that begins at `elements`.
template <class T>
SURVEXT_INLINE void prefetch_next_elements(const T* elements) {
  prefetch_bytes(elements + kTileItems, 0, sizeof(TileArray<T>));
}

template <class opmath_t>
struct alignas(64) ItemTile {
  TileArray<opmath_t> integral_weights[kBoundaryCount], event_weights[2];
  TileArray<opmath_t> boundary_values[kBoundaryCount];  // log_hz forward, its gradient backward.
  TileArray<opmath_t> terms;    // Unweighted. The matrix kernel writes the interior's part.
  TileArray<opmath_t> factors;  // Backward: the gradient in each unweighted term.
  TileArray<double> weights;
  TileArray<int32_t> zeros;  // The interior_begin of a state that has none.

  Range items;
  BoundaryRange boundaries;
  int32_t *interior_begin, *interior_end;

  void select(const LikelihoodState<opmath_t>& state, Range selected_items) {
    items = selected_items;
    interior_begin = state.interior_begin ? state.interior_begin + items.begin : zeros;
    interior_end = state.interior_end + items.begin;
    if (state.interior_begin) prefetch_next_elements(interior_begin);
    prefetch_next_elements(interior_end);
    for (int j = boundaries.begin; j < boundaries.end; ++j) {
      prefetch_next_elements(state.derivatives[j] + items.begin);
    }
  }

  InteriorColumns<int32_t> get_columns(int i) const { return {interior_begin[i], interior_end[i]}; }
};

// Calls callback(std::bool_constant<has_start>). This keeps the tests out of a tile's loops.
template <class Fn>
SURVEXT_INLINE void dispatch_has_start(bool has_start, Fn callback) {
  if (has_start) callback(std::true_type{});
  else callback(std::false_type{});
}

// Column indices with the lanes of Vector<Real>, so that comparing them gives a mask for it.
template <class Real>
using IndexVector = decltype(Vector<Real>{} < Vector<Real>{});

// Loads or stores one element for each lane of a vector V, and converts its type.
template <class V, class Element>
SURVEXT_INLINE V load_converted(const Element* address) {
  return __builtin_convertvector(load_bytes<Vector<Element, sizeof(V) / sizeof(V{}[0])>>(address),
                                 V);
}

template <class V, class Element>
SURVEXT_INLINE void store_converted(Element* address, V x) {
  const auto elements = __builtin_convertvector(x, Vector<Element, sizeof(V) / sizeof(V{}[0])>);
  memcpy(address, &elements, sizeof(elements));
}

// Calls callback(position in the tile, index of the first item, length) for each row's items.
template <class Fn>
SURVEXT_INLINE void for_each_row_segment(Range items, int64_t outcome_count, Fn callback) {
  ItemIndex index = split_item_index(items.begin, outcome_count);
  for (int i = 0; i < get_size(items); index = {index.row + 1, 0}) {
    const int length = min<int64_t>(outcome_count - index.outcome, get_size(items) - i);
    callback(i, index, length);
    i += length;
  }
}

// Converts `count` strided elements. Returns false if an integer may have been rounded.
template <class Real, class Source>
SURVEXT_INLINE bool convert_elements(const Source* source, int64_t stride, int count,
                                     Real* __restrict output) {
  if constexpr (std::is_same_v<Source, int64_t> || std::is_same_v<Source, int32_t>) {
    // Most targets have no SIMD conversion from int64, so the first attempt goes through int32.
    const auto convert = [=](auto narrow_type, int bit_count) {
      uint64_t bits = 0;
      for (int i = 0; i < count; ++i) {
        bits |= static_cast<uint64_t>(source[i * stride]) + (uint64_t{1} << bit_count);
        output[i] = static_cast<decltype(narrow_type)>(source[i * stride]);
      }
      return bits >> (bit_count + 1) == 0;
    };
    if constexpr (sizeof(Real) == 4) return convert(int32_t{}, 24);
    else return convert(int32_t{}, 31) || convert(int64_t{}, 53);
  } else {
    for (int i = 0; i < count; ++i) {
      if constexpr (std::is_integral_v<Source>) output[i] = source[i * stride];
      else output[i] = to_opmath(source[i * stride]);
    }
    return true;
  }
}

// Reads the elements of `items` from an (n, T) or shared `labels`. Returns false if a value may
// have been rounded.
template <class Real>
__attribute__((noinline)) bool read_tile_labels(const MatrixView& labels, int64_t outcome_count,
                                                Range items, Real* output) {
  const auto read_typed = [&](auto source_type) {
    const auto* const data = static_cast<const decltype(source_type)*>(labels.data);
    const int64_t stride = outcome_count == 1 ? labels.row_stride : labels.column_stride;
    const bool is_flat = outcome_count == 1 || labels.row_stride == outcome_count * stride;
    if (is_flat && stride == 1) {
      prefetch_next_elements(data + items.begin);
      return convert_elements(data + items.begin, 1, get_size(items), output);
    }
    bool is_exact = true;
    for_each_row_segment(items, outcome_count, [&](int i, ItemIndex index, int length) {
      const auto* const source = data + get_flat_index(labels, index.row, index.outcome);
      if (labels.column_stride != 0) {
        is_exact &= convert_elements(source, labels.column_stride, length, output + i);
      } else {
        Real value;
        is_exact &= convert_elements(source, 0, 1, &value);
        for (int j = 0; j < length; ++j) output[i + j] = value;
      }
    });
    return is_exact;
  };
  switch (labels.dtype) {
    case Dtype::float32:
      return read_typed(float{});
    case Dtype::uint8:
      return read_typed(uint8_t{});
    case Dtype::int64:
      return read_typed(int64_t{});
    case Dtype::int32:
      return read_typed(int32_t{});
    case Dtype::bfloat16:
      return read_typed(BFloat16{});
    case Dtype::float16:
      return read_typed(Float16{});
    default:
      if constexpr (sizeof(Real) == 8) return read_typed(double{});
      else return false;
  }
}

}  // namespace survext::SURVEXT_TARGET
