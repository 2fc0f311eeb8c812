#include "binding/tensor.h"

#include <initializer_list>

#include "binding/block_cache.h"

namespace survext::binding {
namespace {

struct DtypeEntry {
  const char* name;
  Dtype dtype;
  int64_t item_bytes;
  py::handle torch_dtype = {};
};

// uint8 precedes bool, so that a search by Dtype finds it.
DtypeEntry dtype_table[] = {
    {"float32", Dtype::float32, 4},   {"float64", Dtype::float64, 8},
    {"int64", Dtype::int64, 8},       {"int32", Dtype::int32, 4},
    {"bfloat16", Dtype::bfloat16, 2}, {"float16", Dtype::float16, 2},
    {"uint8", Dtype::uint8, 1},       {"bool", Dtype::uint8, 1},
};

// These references are never released, because the interpreter exits before static destructors run.
struct {
  py::handle tensor_type, parameter_type, bool_dtype;
  py::handle empty, empty_keywords, empty_like, get_num_threads;
} torch_api;

// A property or a method without arguments of torch.Tensor. Using its descriptor, which is looked
// up once, takes half the time of a lookup on each tensor, and an instance cannot shadow it.
class TensorMember {
 public:
  explicit TensorMember(const char* name) : name_(name) {}

  py::object get(py::handle tensor) const {
    PyObject* const descriptor = get_descriptor();
    return steal_or_throw(Py_TYPE(descriptor)->tp_descr_get(descriptor, tensor.ptr(), nullptr));
  }

  py::object call(py::handle tensor) const { return call_function(get_descriptor(), tensor); }

 private:
  PyObject* get_descriptor() const {
    return descriptor_.get(
        [&] { return PyObject_GetAttrString(torch_api.tensor_type.ptr(), name_); });
  }

  const char* name_;
  LazyObject descriptor_;
};

const TensorMember kDataPtr("data_ptr"), kDevice("device"), kDtype("dtype"), kIsCpu("is_cpu"),
    kIsNeg("is_neg"), kIsZeroTensor("_is_zerotensor"), kRequiresGrad("requires_grad"),
    kShape("shape"), kStride("stride");
const Name kEvent("event"), kTime("time"), kStart("start"), kStrata("strata"), kWeight("weight");

const DtypeEntry& find_entry(Dtype dtype) {
  for (const DtypeEntry& entry : dtype_table) {
    if (entry.dtype == dtype) return entry;
  }
  throw py::type_error("Dtype.none has no torch.dtype");
}

bool is_true(const py::object& value) { return value.ptr() == Py_True; }

[[noreturn]] void throw_not_materialized(const char* name) {
  throw_error<py::type_error>("{} must be a dense tensor whose values are in its own storage",
                              name);
}

[[noreturn]] void throw_wrong_shape(const TensorInfo& info, std::initializer_list<int64_t> sizes) {
  py::list expected;
  for (const int64_t size : sizes) {
    expected.append(size == kAnySize ? py::object(py::ellipsis()) : py::int_(size));
  }
  throw_error("{} must have shape {}; got {}", info.name, py::tuple(expected),
              py::tuple(py::list(kShape.get(info.tensor))));
}

bool matches(int64_t size, int64_t expected) { return expected == kAnySize || size == expected; }

VectorView get_first_column(const MatrixView& matrix) {
  return {matrix.data, matrix.row_stride, matrix.dtype};
}

// Fills in the address, the shape and the strides, and returns whether the storage exists.
bool read_layout(TensorInfo& info) {
  py::object shape, strides;
  try {
    info.data = to_pointer(kDataPtr.call(info.tensor));
    strides = kStride.call(info.tensor);
    shape = kShape.get(info.tensor);
  } catch (const py::error_already_set& error) {  // Sparse, nested and wrapper tensors raise.
    if (error.matches(PyExc_RuntimeError)) return false;
    throw;
  }
  if (!PyTuple_Check(shape.ptr()) || !PyTuple_Check(strides.ptr())) return false;
  info.dimension_count = PyTuple_GET_SIZE(shape.ptr());
  if (info.dimension_count > TensorInfo::kMaxDimensions) {
    throw_error("{} must have at most {} dimensions; got shape {}", info.name,
                TensorInfo::kMaxDimensions, py::tuple(py::list(shape)));
  }
  bool is_empty = false;
  for (int i = 0; i < info.dimension_count; ++i) {
    info.shape[i] = to_int64(PyTuple_GET_ITEM(shape.ptr(), i));
    info.strides[i] = to_int64(PyTuple_GET_ITEM(strides.ptr(), i));
    is_empty |= info.shape[i] == 0;
  }
  return is_empty || info.data != nullptr;
}

}  // namespace

VectorView TensorInfo::to_scalar() const {
  if (dimension_count != 0) throw_wrong_shape(*this, {});
  return {data, 0, dtype};
}

// The stride of a dimension of size 0 or 1 is arbitrary. The kernels select code paths by strides,
// so to_vector and to_matrix replace it with the contiguous one.
VectorView TensorInfo::to_vector(int64_t size) const {
  if (!is_vector() || !matches(shape[0], size)) throw_wrong_shape(*this, {size});
  return {data, shape[0] > 1 ? strides[0] : 1, dtype};
}

MatrixView TensorInfo::to_matrix(int64_t row_count, int64_t column_count) const {
  if (dimension_count != 2 || !matches(shape[0], row_count) || !matches(shape[1], column_count)) {
    throw_wrong_shape(*this, {row_count, column_count});
  }
  const int64_t row_stride = shape[0] > 1 ? strides[0] : shape[1];
  return {data, shape[0], shape[1], row_stride, shape[1] > 1 ? strides[1] : 1, dtype};
}

void* TensorInfo::to_array(Dtype expected_dtype, int64_t element_count) const {
  int64_t count = 1;
  bool is_contiguous = true;
  for (int i = dimension_count - 1; i >= 0; --i) {
    is_contiguous &= shape[i] == 1 || strides[i] == count;
    count *= shape[i];
  }
  if (dtype != expected_dtype || count != element_count || !(is_contiguous || count == 0)) {
    throw_error("{} must be a contiguous {} tensor of {} elements; got {}, {} elements, strides {}",
                name, find_entry(expected_dtype).name, element_count, kDtype.get(tensor), count,
                kStride.call(tensor));
  }
  return data;
}

TensorReader::TensorReader(TorchDevice device)
    : device_(std::move(device)), is_cpu_(device_.attr("type").cast<std::string>() == "cpu") {}

bool TensorReader::is_on_device(py::handle tensor) const {
  return is_cpu_ ? is_true(kIsCpu.get(tensor)) : kDevice.get(tensor).equal(device_);
}

TensorInfo TensorReader::read(const char* name, py::handle tensor, DtypeSet dtypes) const {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(torch_api.tensor_type) && !type.is(torch_api.parameter_type)) {
    throw_error<py::type_error>("{} must be a plain torch.Tensor; got {}", name,
                                type.attr("__name__"));
  }
  if (!is_on_device(tensor)) {
    throw_error("{} must be on {}; got {}", name, device_, kDevice.get(tensor));
  }

  const py::object torch_dtype = kDtype.get(tensor);
  TensorInfo info{name, tensor, nullptr, get_dtype(torch_dtype), 0, {}, {}};
  if (info.dtype == Dtype::none || (dtypes == DtypeSet::floating && !is_floating(info.dtype)) ||
      (dtypes == DtypeSet::numeric && torch_dtype.is(torch_api.bool_dtype))) {
    throw_error<py::type_error>("{} has the unsupported dtype {}", name, torch_dtype);
  }
  if (!read_layout(info) || is_true(kIsNeg.call(tensor)) || is_true(kIsZeroTensor.call(tensor))) {
    throw_not_materialized(name);
  }
  return info;
}

TensorInfo TensorReader::read_constant(const char* name, py::handle tensor, DtypeSet dtypes) const {
  const TensorInfo info = read(name, tensor, dtypes);
  if (is_floating(info.dtype) && is_true(kRequiresGrad.get(tensor))) {
    throw_error("{} must have requires_grad=False", name);
  }
  return info;
}

VectorView TensorReader::read_optional_vector(const char* name, const std::optional<Tensor>& tensor,
                                              int64_t size) const {
  if (!tensor) return {nullptr, 0, Dtype::none};
  return read(name, *tensor, DtypeSet::numeric_or_bool).to_vector(size);
}

MatrixView TensorReader::read_label(py::handle object, const Name& name, DtypeSet dtypes,
                                    bool is_optional, int64_t row_count,
                                    int64_t column_count) const {
  const py::object tensor = get_attribute(object, name);
  if (is_optional && tensor.is_none()) return {nullptr, 0, 1, 0, 0, Dtype::none};
  const TensorInfo info = read_constant(name.text(), tensor, dtypes);
  if (column_count > 1 && !info.is_vector()) return info.to_matrix(row_count, column_count);
  const VectorView vector = info.to_vector(row_count);
  return {vector.data, info.shape[0], 1, vector.stride, 0, vector.dtype};
}

OutcomeColumns TensorReader::read_outcome_columns(py::handle object, int64_t column_count) const {
  if (column_count < 1 || column_count > kMaxRows) {
    throw_error("the number of outcomes must be from 1 to {}; got {}", kMaxRows, column_count);
  }
  constexpr DtypeSet kNumeric = DtypeSet::numeric, kAny = DtypeSet::numeric_or_bool;
  OutcomeColumns outcomes{};
  outcomes.column_count = column_count;
  outcomes.event = read_label(object, kEvent, kAny, false, kAnySize, column_count);
  const int64_t row_count = outcomes.row_count = outcomes.event.row_count;
  if (row_count > kMaxRows) {
    throw_error("event must have at most {} rows; got {}", kMaxRows, row_count);
  }
  outcomes.time = read_label(object, kTime, kNumeric, false, row_count, column_count);
  outcomes.start = read_label(object, kStart, kNumeric, true, row_count, column_count);
  outcomes.strata = get_first_column(read_label(object, kStrata, kAny, true, row_count, 1));
  outcomes.weight = read_label(object, kWeight, kAny, true, row_count, column_count);
  const Dtype start = outcomes.start.dtype, time = outcomes.time.dtype;
  if (start != time && is_floating(start) && is_floating(time)) {
    throw_error<py::type_error>("start must have the dtype of time, {}; got {}",
                                get_torch_dtype(time), get_torch_dtype(start));
  }
  return outcomes;
}

Outcomes TensorReader::read_outcomes(py::handle object) const {
  const OutcomeColumns outcomes = read_outcome_columns(object, 1);
  return {outcomes.row_count,
          get_first_column(outcomes.event),
          get_first_column(outcomes.time),
          get_first_column(outcomes.start),
          outcomes.strata,
          get_first_column(outcomes.weight)};
}

Allocation allocate_tensor(py::handle device, std::optional<int64_t> size, Dtype dtype) {
  const py::object shape = size ? py::object(py::int_(*size)) : py::tuple();
  PyObject* const arguments[] = {shape.ptr(), get_torch_dtype(dtype).ptr(), device.ptr()};
  Tensor tensor = steal_or_throw(
      PyObject_Vectorcall(torch_api.empty.ptr(), arguments, 1, torch_api.empty_keywords.ptr()));
  void* const data = to_pointer(kDataPtr.call(tensor));
  // A dispatch mode can make torch.empty return a tensor without storage.
  if (data == nullptr && size != 0) throw_not_materialized("the result of torch.empty");
  return {std::move(tensor), data};
}

static Tensor allocate_like(const TensorInfo& like) {
  int64_t size = 1;
  for (int i = 0; i < like.dimension_count; ++i) size *= like.shape[i];
  if (size * get_item_bytes(like.dtype) < kMinBlockBytes ||
      !like.tensor.attr("is_cpu").cast<bool>() ||
      !like.tensor.attr("is_contiguous")().cast<bool>()) {
    return call_function(torch_api.empty_like, like.tensor);
  }
  const Tensor tensor = allocate_cpu_tensor(like.tensor.attr("device"), size, like.dtype).tensor;
  tensor.attr("resize_")(like.tensor.attr("shape"));  // Autograd treats a view differently.
  return tensor;
}

AllocationLike::AllocationLike(const TensorInfo& like) : tensor(allocate_like(like)), info(like) {
  info.tensor = tensor;
  if (!read_layout(info)) throw_not_materialized("the result of torch.empty_like");
}

py::handle get_torch_dtype(Dtype dtype) { return find_entry(dtype).torch_dtype; }

Dtype get_dtype(py::handle torch_dtype) {
  for (const DtypeEntry& entry : dtype_table) {
    if (torch_dtype.is(entry.torch_dtype)) return entry.dtype;
  }
  return Dtype::none;
}

int64_t get_item_bytes(Dtype dtype) { return find_entry(dtype).item_bytes; }

int get_torch_thread_count() {
  return to_int64(steal_or_throw(PyObject_CallNoArgs(torch_api.get_num_threads.ptr())));
}

void initialize_torch_api() {
  const py::module_ torch = py::module_::import("torch");
  const auto get = [&](const char* name) { return py::object(torch.attr(name)).release(); };
  for (DtypeEntry& entry : dtype_table) entry.torch_dtype = get(entry.name);
  torch_api.tensor_type = get("Tensor");
  torch_api.parameter_type = py::object(get("nn").attr("Parameter")).release();
  torch_api.bool_dtype = get("bool");
  torch_api.empty = get("empty");
  torch_api.empty_keywords = py::make_tuple(steal_or_throw(PyUnicode_InternFromString("dtype")),
                                            steal_or_throw(PyUnicode_InternFromString("device")))
                                 .release();
  torch_api.empty_like = get("empty_like");
  torch_api.get_num_threads = get("get_num_threads");
}

}  // namespace survext::binding
