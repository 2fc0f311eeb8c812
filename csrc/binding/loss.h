// The arguments and outputs that the bindings of all losses share.
#pragma once

#include <tuple>
#include <utility>

#include "binding/backend.h"

namespace survext::binding {

// The fields of the named tuples in survext/_common/loss_inputs.py, besides the outcomes.
inline const Name kLogHz("log_hz"), kEvalTime("eval_time"), kReduction("reduction"),
    kTimeUpperField("time_upper");

inline constexpr std::pair<const char*, Reduction> kReductions[] = {
    {"mean", Reduction::mean},
    {"sum", Reduction::sum},
    {"none", Reduction::none},
    {"event_mean", Reduction::event_mean},
};

// Returns the value of a string option. Options are strings because a schema cannot hold an enum.
template <class Value, size_t kCount>
Value read_option(py::handle inputs, const Name& name,
                  const std::pair<const char*, Value> (&choices)[kCount]) {
  const py::object option = get_attribute(inputs, name);
  for (const auto& [text, value] : choices) {
    if (PyUnicode_Check(option.ptr()) &&
        PyUnicode_CompareWithASCIIString(option.ptr(), text) == 0) {
      return value;
    }
  }
  throw_error("{} has the unsupported value {!r}", name.text(), option);
}

inline Reduction read_reduction(py::handle inputs) {
  return read_option(inputs, kReduction, kReductions);
}

// A full likelihood has no event_mean.
inline Reduction read_likelihood_reduction(py::handle inputs) {
  const Reduction reduction = read_reduction(inputs);
  if (reduction == Reduction::event_mean) {
    throw py::value_error("reduction has the unsupported value 'event_mean'");
  }
  return reduction;
}

// Returns a view with Dtype::none for None.
inline MatrixView read_time_upper(const Backend& backend, py::handle inputs, Dtype time_dtype,
                                  int64_t row_count, int64_t outcome_count) {
  const MatrixView upper = backend.reader.read_label(inputs, kTimeUpperField, DtypeSet::numeric,
                                                     true, row_count, outcome_count);
  if (upper.dtype != time_dtype && is_floating(upper.dtype) && is_floating(time_dtype)) {
    throw_error<py::type_error>("time_upper must have the dtype of time, {}; got {}",
                                get_torch_dtype(time_dtype), get_torch_dtype(upper.dtype));
  }
  return upper;
}

struct LossOutput {
  Tensor tensor;
  VectorView view;
};

// The loss is float64 if log_hz is, and otherwise float32.
inline LossOutput allocate_loss(const Backend& backend, Reduction reduction, int64_t row_count,
                                Dtype log_hz_dtype) {
  const Dtype dtype = log_hz_dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
  std::optional<int64_t> size;
  if (reduction == Reduction::none) size = row_count;
  Allocation loss = allocate_tensor(backend.device, size, dtype);
  return {std::move(loss.tensor), {loss.data, 1, dtype}};
}

inline VectorView read_grad_output(const Backend& backend, py::handle grad_output,
                                   Reduction reduction, int64_t row_count) {
  const TensorInfo info = backend.reader.read("grad_output", grad_output, DtypeSet::floating);
  return reduction == Reduction::none ? info.to_vector(row_count) : info.to_scalar();
}

// The public argument, as survext/_validation/policy.py has resolved it for the device.
using Checks = std::optional<bool>;

// Returns the Status bits that Python must act on, after the launch of a forward pass:
// - for True, those of `state`, which are an error. On CUDA this synchronizes.
// - for None, those that this or an earlier call has reported by now, which are a warning.
// - for False, none.
inline int64_t collect_status(const Backend& backend, Checks checks, const Allocation& state) {
  if (!checks.has_value()) return backend.take_violations();
  return *checks ? backend.read_status(state) : 0;
}

// The loss, the state for the backward pass, and the result of collect_status.
using ForwardResult = std::tuple<Tensor, Tensor, int64_t>;

// Adapts a member function of Call, which is constructed from a Backend and the inputs, to a method
// of Backend whose first argument is `inputs`.
template <class Call, class Result, class... Args>
auto as_method(Result (Call::*function)(Args...)) {
  return [function](const Backend& backend, const typename Call::Inputs& inputs, Args... args) {
    return (Call(backend, inputs).*function)(args...);
  };
}

}  // namespace survext::binding
