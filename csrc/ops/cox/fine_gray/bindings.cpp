// The Fine-Gray loss. Its state tensor is that of the Cox loss's vector form, with the risk sets,
// and then the retention.

#include "ops/cox/bindings.h"
#include "ops/cox/fine_gray/api.h"

namespace survext::binding {

SURVEXT_PYTHON_TYPE(FineGrayInputs, "FineGrayInputs");

namespace {

const Name kCause("cause");

int64_t get_cox_bytes(const Backend& backend, int64_t row_count, bool has_start) {
  return get_state_bytes(backend, CoxForm::vector, row_count, 0, has_start, true);
}

// Linear in row_count. The 8 bytes are the capacity for aligning the retention.
int64_t get_fine_gray_state_bytes(const Backend& backend, int64_t row_count, bool has_start) {
  return get_cox_bytes(backend, row_count, has_start) + 8 +
         backend.get_entry_points<FineGrayEntryPoints>().get_retention_bytes(row_count);
}

// The checked arguments of one call.
class FineGrayCall {
 public:
  using Inputs = FineGrayInputs;

  FineGrayCall(const Backend& backend, const FineGrayInputs& inputs)
      : backend_(backend),
        steps_(backend.get_entry_points<FineGrayEntryPoints>()),
        log_hz_(backend.reader.read("log_hz", get_attribute(inputs, kLogHz), DtypeSet::floating)) {
    args_.outcomes = backend.reader.read_outcomes(inputs);
    if (args_.outcomes.weight.dtype != Dtype::none) throw py::value_error("weight must be None");
    row_count_ = args_.outcomes.row_count;
    has_start_ = args_.outcomes.start.dtype != Dtype::none;
    args_.log_hz = log_hz_.to_vector(row_count_);
    args_.efron = read_option(inputs, kTiesMethod, kIsEfron);
    args_.reduction = read_reduction(inputs);
    const py::object cause = get_attribute(inputs, kCause);
    if (!PyLong_CheckExact(cause.ptr()) || cause < py::int_(1) || cause > py::int_(INT32_MAX)) {
      throw_error("cause must be an integer from 1 to {}; got {!r}", INT32_MAX, cause);
    }
    args_.cause = cause.cast<int32_t>();
  }

  ForwardResult forward(Checks checks) {
    const Allocation state = backend_.allocate_state(get_total_state_bytes());
    set_state(state.data);
    const int64_t sums_bytes = (row_count_ + 1) * 2 * sizeof(double);
    const Allocation scratch = backend_.allocate_state(sums_bytes + 2 * row_count_);
    args_.added_sums = args_.retained_sums = scratch.data;
    args_.is_cause = static_cast<uint8_t*>(scratch.data) + sums_bytes;
    args_.is_competing = args_.is_cause + row_count_;
    Outcomes cause_outcomes = args_.outcomes;
    cause_outcomes.event = {args_.is_cause, 1, Dtype::uint8};
    const LossOutput loss = allocate_loss(backend_, args_.reduction, row_count_, log_hz_.dtype);
    Launch launch(backend_, !checks.has_value());
    launch.run(steps_.classify_rows, args_);
    launch.run(backend_.get_entry_points<RiskSetsEntryPoints>().build,
               RiskSetsArgs{cause_outcomes, args_.risk_sets});
    launch.run(steps_.sum_retained_rows, args_);
    launch.run(backend_.get_entry_points<CoxVectorEntryPoints>().forward, args_, loss.view);
    return {loss.tensor, state.tensor, collect_status(backend_, checks, state)};
  }

  Tensor backward(const Tensor& grad_output, const Tensor& state) {
    read_state(state);
    const VectorView grad_output_view =
        read_grad_output(backend_, grad_output, args_.reduction, row_count_);
    const AllocationLike grad(log_hz_);
    const VectorView grad_view = grad.info.to_vector(row_count_);
    Launch launch(backend_);
    launch.run(backend_.get_entry_points<CoxVectorEntryPoints>().backward, args_, grad_output_view,
               grad_view);
    launch.run(steps_.add_retained_gradient, args_, grad_output_view, grad_view);
    return grad.tensor;
  }

  Tensor compute_log_jumps(const Tensor& state) {
    read_state(state);
    return compute_cox_log_jumps(backend_, args_);
  }

 private:
  int64_t get_total_state_bytes() const {
    return get_fine_gray_state_bytes(backend_, row_count_, has_start_);
  }

  void set_state(void* state) {
    char* const bytes = static_cast<char*>(state);
    args_.state = state;
    args_.risk_sets = bytes + get_risk_sets_offset(backend_, CoxForm::vector, row_count_, 0);
    args_.retention = bytes + round_up_to_int64(get_cox_bytes(backend_, row_count_, has_start_));
  }

  void read_state(const Tensor& state) {
    set_state(backend_.read_state("state", state, get_total_state_bytes()));
  }

  const Backend& backend_;
  const FineGrayEntryPoints& steps_;
  const TensorInfo log_hz_;
  FineGrayArgs args_{};
  int64_t row_count_;
  bool has_start_;
};

}  // namespace

void bind_fine_gray(py::module_&, BackendClass& backend) {
  using py::arg;
  backend
      .def("get_fine_gray_state_bytes", get_fine_gray_state_bytes, arg("row_count"),
           arg("has_start"))
      .def("fine_gray_forward", as_method(&FineGrayCall::forward), arg("inputs"), arg("checks"))
      .def("fine_gray_backward", as_method(&FineGrayCall::backward), arg("inputs"),
           arg("grad_output"), arg("state"))
      .def("compute_fine_gray_log_jumps", as_method(&FineGrayCall::compute_log_jumps),
           arg("inputs"), arg("state"));
}

}  // namespace survext::binding
