// The only code that turns a torch.Tensor into an address, and that allocates tensors.
//
// The kernels trust their arguments, so every view is made by a TensorReader, which checks the
// tensor's type, storage, device, dtype and shape. It throws TypeError or ValueError for anything
// that a kernel cannot read as it is, and never converts. The messages name the argument.
#pragma once

#include <optional>

#include "binding/python.h"
#include "core/types.h"

namespace survext::binding {

SURVEXT_PYTHON_TYPE(Tensor, "torch.Tensor");
SURVEXT_PYTHON_TYPE(TorchDevice, "torch.device");
SURVEXT_PYTHON_TYPE(TorchDtype, "torch.dtype");
SURVEXT_PYTHON_TYPE(OutcomesObject, "Outcomes");

// The sort packs a row index and the type of its endpoint into 32 bits.
constexpr int64_t kMaxRows = 1'000'000'000;

// In place of a size, accepts any size.
constexpr int64_t kAnySize = -1;

enum class DtypeSet { floating, numeric, numeric_or_bool };

constexpr bool is_floating(Dtype dtype) {
  return dtype == Dtype::float32 || dtype == Dtype::float64 || dtype == Dtype::bfloat16 ||
         dtype == Dtype::float16;
}

// The metadata of a plain, materialized tensor. Its conversions check the shape.
struct TensorInfo {
  static constexpr int kMaxDimensions = 3;

  const char* name;
  py::handle tensor;
  void* data;
  Dtype dtype;
  int dimension_count;
  int64_t shape[kMaxDimensions], strides[kMaxDimensions];

  bool is_vector() const { return dimension_count == 1 || (dimension_count == 2 && shape[1] == 1); }

  VectorView to_scalar() const;
  VectorView to_vector(int64_t size) const;  // Shape (size,) or (size, 1).
  MatrixView to_matrix(int64_t row_count, int64_t column_count) const;
  // Any contiguous shape with `element_count` elements.
  void* to_array(Dtype expected_dtype, int64_t element_count) const;
};

// Reads the tensors of one device.
class TensorReader {
 public:
  explicit TensorReader(TorchDevice device);

  bool is_cpu() const { return is_cpu_; }

  // Accepts a torch.Tensor or torch.nn.Parameter whose values are in its own storage: no other
  // subclass, no wrapper of torch.func, no ZeroTensor and no view with a lazy negation.
  TensorInfo read(const char* name, py::handle tensor, DtypeSet dtypes) const;

  // The same for a tensor that gets no gradient, and therefore must not require one.
  TensorInfo read_constant(const char* name, py::handle tensor, DtypeSet dtypes) const;

  // Returns a view with Dtype::none for None.
  VectorView read_optional_vector(const char* name, const std::optional<Tensor>& tensor,
                                  int64_t size) const;

  template <class T>
  T* read_array(const char* name, py::handle tensor, Dtype dtype, int64_t element_count) const {
    return static_cast<T*>(read(name, tensor, DtypeSet::numeric).to_array(dtype, element_count));
  }

  // Reads the attributes `event`, `time`, `start`, `strata` and `weight` of `object`.
  Outcomes read_outcomes(py::handle object) const;

  // The same for several outcomes. A field other than `strata` is a vector, which they share, or
  // has `column_count` columns.
  OutcomeColumns read_outcome_columns(py::handle object, int64_t column_count) const;

  // Reads one such attribute. Returns a view with Dtype::none for an optional one that is None.
  MatrixView read_label(py::handle object, const Name& name, DtypeSet dtypes, bool is_optional,
                        int64_t row_count, int64_t column_count) const;

 private:
  bool is_on_device(py::handle tensor) const;

  TorchDevice device_;
  bool is_cpu_;
};

// A tensor that the binding allocated, and the address of its first element.
struct Allocation {
  Tensor tensor;
  void* data;
};

// torch.empty, with shape (size,), or () if `size` is omitted.
Allocation allocate_tensor(py::handle device, std::optional<int64_t> size, Dtype dtype);

// torch.empty_like: a tensor with the shape, the dtype and, if that is dense, the layout of `like`.
// A large contiguous CPU tensor is on a block of block_cache.h.
struct AllocationLike {
  Tensor tensor;
  TensorInfo info;

  explicit AllocationLike(const TensorInfo& like);
};

py::handle get_torch_dtype(Dtype dtype);
Dtype get_dtype(py::handle torch_dtype);  // Dtype::none if no kernel reads it.
int64_t get_item_bytes(Dtype dtype);
int get_torch_thread_count();

// Imports torch. Must be called before any other function of this header.
void initialize_torch_api();

}  // namespace survext::binding
