#include "binding/loss.h"
#include "ops/weibull/api.h"

namespace survext::binding {

SURVEXT_PYTHON_TYPE(WeibullInputs, "WeibullInputs");

namespace {

// The checked arguments of one call.
class WeibullCall {
 public:
  using Inputs = WeibullInputs;

  WeibullCall(const Backend& backend, const WeibullInputs& inputs)
      : backend_(backend),
        entry_points_(backend.get_entry_points<WeibullEntryPoints>()),
        log_params_(
            backend.reader.read("log_params", get_attribute(inputs, kLogHz), DtypeSet::floating)) {
    args_.outcomes = backend.reader.read_outcomes(inputs);
    row_count_ = args_.outcomes.row_count;
    args_.reduction = read_likelihood_reduction(inputs);
    args_.log_params = log_params_.to_matrix(row_count_, kAnySize);
    if (args_.log_params.column_count != 1 && args_.log_params.column_count != 2) {
      throw_error("log_params must have 1 or 2 columns; got {}", args_.log_params.column_count);
    }
    const MatrixView upper =
        read_time_upper(backend, inputs, args_.outcomes.time.dtype, row_count_, 1);
    args_.time_upper = {upper.data, upper.row_stride, upper.dtype};
  }

  ForwardResult forward(Checks checks) {
    const Allocation state = backend_.allocate_state(get_state_bytes());
    args_.state = state.data;
    const LossOutput loss = allocate_loss(backend_, args_.reduction, row_count_, log_params_.dtype);
    Launch(backend_, !checks.has_value()).run(entry_points_.forward, args_, loss.view);
    return {loss.tensor, state.tensor, collect_status(backend_, checks, state)};
  }

  Tensor backward(const Tensor& grad_output, const Tensor& state) {
    args_.state = backend_.read_state("state", state, get_state_bytes());
    const VectorView grad_output_view =
        read_grad_output(backend_, grad_output, args_.reduction, row_count_);
    const AllocationLike grad(log_params_);
    Launch(backend_).run(entry_points_.backward, args_, grad_output_view,
                         grad.info.to_matrix(row_count_, kAnySize));
    return grad.tensor;
  }

 private:
  int64_t get_state_bytes() const {
    return entry_points_.get_state_bytes(row_count_, log_params_.dtype);
  }

  const Backend& backend_;
  const WeibullEntryPoints& entry_points_;
  const TensorInfo log_params_;
  WeibullArgs args_{};
  int64_t row_count_;
};

int64_t get_weibull_state_bytes(const Backend& backend, int64_t row_count,
                                const TorchDtype& log_params_dtype) {
  return backend.get_entry_points<WeibullEntryPoints>().get_state_bytes(
      row_count, get_dtype(log_params_dtype));
}

}  // namespace

void bind_weibull(py::module_&, BackendClass& backend) {
  using py::arg;
  backend
      .def("get_weibull_state_bytes", get_weibull_state_bytes, arg("row_count"),
           arg("log_params_dtype"))
      .def("weibull_forward", as_method(&WeibullCall::forward), arg("inputs"), arg("checks"))
      .def("weibull_backward", as_method(&WeibullCall::backward), arg("inputs"), arg("grad_output"),
           arg("state"));
}

}  // namespace survext::binding
