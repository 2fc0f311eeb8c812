// Element access for VectorView and MatrixView, whose dtypes are known only at run time, and
// dispatch from a run-time dtype to a template. No function here checks bounds.
#pragma once

#include "core/half.h"

namespace survext::SURVEXT_TARGET {

// False for an optional argument that was omitted.
SURVEXT_HOST_DEVICE bool is_present(const VectorView& view) { return view.dtype != Dtype::none; }

SURVEXT_HOST_DEVICE bool is_integer(Dtype dtype) { return dtype >= Dtype::int64; }

SURVEXT_HOST_DEVICE int get_element_size(Dtype dtype) {
  constexpr uint32_t kSizes = 0x14822840;  // One hexadecimal digit for each Dtype, from the right.
  return kSizes >> 4 * static_cast<int>(dtype) & 15;
}

template <class T>
SURVEXT_INLINE T& get_element(const VectorView& view, int64_t i) {
  return static_cast<T*>(view.data)[i * view.stride];
}

template <class T>
SURVEXT_INLINE T* get_row_pointer(const MatrixView& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride;
}

SURVEXT_HOST_DEVICE VectorView get_column(const MatrixView& matrix, int64_t column) {
  const int64_t byte_offset = column * matrix.column_stride * get_element_size(matrix.dtype);
  return {static_cast<char*>(matrix.data) + byte_offset, matrix.row_stride, matrix.dtype};
}

SURVEXT_HOST_DEVICE VectorView get_diagonal(const MatrixView& matrix) {
  return {matrix.data, matrix.row_stride + matrix.column_stride, matrix.dtype};
}

// matrix[row, column] is element get_flat_index(matrix, row, column) of flatten(matrix).
SURVEXT_INLINE VectorView flatten(const MatrixView& matrix) {
  return {matrix.data, 1, matrix.dtype};
}

SURVEXT_INLINE int64_t get_flat_index(const MatrixView& matrix, int64_t row, int64_t column) {
  return row * matrix.row_stride + column * matrix.column_stride;
}

// True for a column-major matrix.
SURVEXT_HOST_DEVICE bool is_transposed(const MatrixView& matrix) {
  return matrix.row_stride == 1 && matrix.column_stride > 1;
}

// `view` has an integer dtype.
SURVEXT_INLINE int64_t read_integer(const VectorView& view, int64_t i) {
  if (view.dtype == Dtype::uint8) return get_element<uint8_t>(view, i);
  if (view.dtype == Dtype::int64) return get_element<int64_t>(view, i);
  return get_element<int32_t>(view, i);
}

SURVEXT_INLINE double read(const VectorView& view, int64_t i) {
  if (SURVEXT_LIKELY(view.dtype == Dtype::float32)) return get_element<float>(view, i);
  if (is_integer(view.dtype)) return static_cast<double>(read_integer(view, i));
  if (view.dtype == Dtype::float64) return get_element<double>(view, i);
  if (view.dtype == Dtype::bfloat16) return to_opmath(get_element<BFloat16>(view, i));
  return to_opmath(get_element<Float16>(view, i));
}

// `view` has a floating-point dtype.
SURVEXT_INLINE void write(const VectorView& view, int64_t i, double value) {
  const float rounded = static_cast<float>(value);
  if (SURVEXT_LIKELY(view.dtype == Dtype::float32)) {
    get_element<float>(view, i) = rounded;
  } else if (view.dtype == Dtype::float64) {
    get_element<double>(view, i) = value;
  } else if (view.dtype == Dtype::bfloat16) {
    get_element<BFloat16>(view, i) = from_opmath<BFloat16>(rounded);
  } else {
    get_element<Float16>(view, i) = from_opmath<Float16>(rounded);
  }
}

SURVEXT_INLINE void prefetch(const VectorView& view, int64_t i) {
  prefetch(static_cast<const char*>(view.data) + i * view.stride * get_element_size(view.dtype));
}

// Rounds x to a value of the floating-point `dtype`.
SURVEXT_INLINE double round_to_dtype(Dtype dtype, double x) {
  const float rounded = static_cast<float>(x);
  if (dtype == Dtype::float32) return rounded;
  if (dtype == Dtype::bfloat16) return to_opmath(from_opmath<BFloat16>(rounded));
  return dtype == Dtype::float16 ? to_opmath(from_opmath<Float16>(rounded)) : x;
}

// A tag for the dtype that a loop is compiled for. On a CPU, testing a dtype for each element costs
// as much as the arithmetic. Calling `specialize` inside the loop makes the dtype a constant, so
// the compiler removes those tests from `read` and `write`.
template <Dtype kDtype>
struct StaticDtype {
  static constexpr bool kIsDynamic = kDtype == Dtype::none;

  static SURVEXT_INLINE VectorView specialize(const VectorView& view) {
    return kIsDynamic ? view : VectorView{view.data, view.stride, kDtype};
  }
};

// The tag of the loop that accepts every dtype.
using DynamicDtype = StaticDtype<Dtype::none>;

// Calls `callback(StaticDtype<dtype>{})` for a floating-point dtype, or with Dtype::none.
template <class Fn>
SURVEXT_INLINE void dispatch_static_dtype(Dtype dtype, Fn callback) {
  if (dtype == Dtype::float32) callback(StaticDtype<Dtype::float32>{});
  else if (dtype == Dtype::float64) callback(StaticDtype<Dtype::float64>{});
  else if (dtype == Dtype::bfloat16) callback(StaticDtype<Dtype::bfloat16>{});
  else if (dtype == Dtype::float16) callback(StaticDtype<Dtype::float16>{});
  else callback(DynamicDtype{});
}

// Calls `callback(T{})` with the C++ type of a floating-point dtype.
template <class Fn>
void dispatch_float_dtype(Dtype dtype, Fn callback) {
  if (dtype == Dtype::float32) callback(float{});
  else if (dtype == Dtype::float64) callback(double{});
  else if (dtype == Dtype::bfloat16) callback(BFloat16{});
  else callback(Float16{});
}

}  // namespace survext::SURVEXT_TARGET
