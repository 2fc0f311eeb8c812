#include "ops/likelihood/bindings.h"

#include "binding/loss.h"

namespace survext::binding {

SURVEXT_PYTHON_TYPE(LikelihoodInputs, "LikelihoodInputs");

namespace {

constexpr int64_t kMaxLikelihoodColumns = int64_t{1} << 30;  // Columns are indexed in int32.

const Name kGrid("grid"), kTimeUpper("time_upper"), kModel("model"),
    kHasCauseCodes("has_cause_codes");

// The checked arguments of one call.
class LikelihoodCall {
 public:
  LikelihoodCall(const Backend& backend, const LikelihoodInputs& inputs)
      : backend_(backend),
        entry_points_(backend.get_entry_points<LikelihoodEntryPoints>()),
        log_hz_(backend.reader.read("log_hz", get_attribute(inputs, kLogHz), DtypeSet::floating)),
        has_outcome_dimension_(log_hz_.dimension_count == 3) {
    args_.model = read_option(inputs, kModel, kModels);
    args_.reduction = read_reduction(inputs);
    if (args_.reduction == Reduction::event_mean) {
      throw py::value_error("reduction has the unsupported value 'event_mean'");
    }
    read_labels(inputs);
    args_.log_hz = view_outcome_matrices(log_hz_, args_.outcomes.row_count);
    const int64_t column_count = args_.log_hz.matrix.column_count;
    if (column_count < 1 || column_count > kMaxLikelihoodColumns) {
      throw_error("log_hz must have 1 to {} columns; got {}", kMaxLikelihoodColumns, column_count);
    }
    if (args_.model != HazardModel::discrete) read_grid(get_attribute(inputs, kGrid));
  }

  ForwardResult forward(Checks checks) {
    const Allocation state = backend_.allocate_state(get_state_bytes());
    args_.state = state.data;
    const LossOutput loss = allocate_loss(backend_, args_.reduction, count_items(), log_hz_.dtype);
    if (args_.reduction == Reduction::none && has_outcome_dimension_) {
      // Autograd would forbid in-place operations on a view.
      loss.tensor.attr("resize_")(args_.outcomes.row_count, args_.outcomes.column_count);
    }
    Launch(backend_, !checks.has_value()).run(entry_points_.forward, args_, loss.view);
    return {loss.tensor, state.tensor, collect_status(backend_, checks, state)};
  }

  Tensor backward(const Tensor& grad_output, const Tensor& state) {
    args_.state = backend_.read_state("state", state, get_state_bytes());
    const MatrixView grad_output_view = view_grad_output(grad_output);
    const AllocationLike grad(log_hz_);
    Launch(backend_).run(entry_points_.backward, args_, grad_output_view,
                         view_outcome_matrices(grad.info, kAnySize));
    return grad.tensor;
  }

 private:
  void read_labels(const LikelihoodInputs& inputs) {
    const int64_t outcome_count = has_outcome_dimension_ ? log_hz_.shape[2] : 1;
    OutcomeColumns& outcomes = args_.outcomes;
    outcomes = backend_.reader.read_outcome_columns(inputs, outcome_count);
    outcomes.has_cause_codes = get_attribute(inputs, kHasCauseCodes).cast<bool>();
    const int64_t expected_event_columns = outcomes.has_cause_codes ? 1 : outcome_count;
    if (outcomes.event.column_count != expected_event_columns) {
      throw_error("event must have {} columns; got {}", expected_event_columns,
                  outcomes.event.column_count);
    }
    if (args_.model == HazardModel::flexible && has_outcome_dimension_) {
      throw py::value_error("log_hz must have 2 dimensions in the flexible model; got 3");
    }
    if (outcomes.has_cause_codes &&
        (!has_outcome_dimension_ || outcomes.time.column_count != 1 ||
         outcomes.start.column_count != 1 || outcomes.weight.column_count != 1)) {
      throw py::value_error("competing risks require an (n, K, C) log_hz, and (n,) labels");
    }
    args_.time_upper = backend_.reader.read_label(inputs, kTimeUpper, DtypeSet::numeric, true,
                                                  outcomes.row_count, outcome_count);
    const Dtype upper = args_.time_upper.dtype, time = outcomes.time.dtype;
    if (upper != Dtype::none &&
        (args_.model == HazardModel::discrete || outcomes.has_cause_codes)) {
      throw py::value_error("time_upper must be None for discrete time and for competing risks");
    }
    if (upper != time && is_floating(upper) && is_floating(time)) {
      throw_error<py::type_error>("time_upper must have the dtype of time, {}; got {}",
                                  get_torch_dtype(time), get_torch_dtype(upper));
    }
  }

  void read_grid(py::handle tensor) {
    const bool is_flexible = args_.model == HazardModel::flexible;
    const TensorInfo grid = backend_.reader.read_constant(is_flexible ? "eval_time" : "cuts",
                                                          tensor, DtypeSet::numeric);
    if (grid.dtype != Dtype::float32 && grid.dtype != Dtype::float64 &&
        grid.dtype != Dtype::int64) {
      throw_error<py::type_error>("{} must be float32, float64 or int64; got {}", grid.name,
                                  get_torch_dtype(grid.dtype));
    }
    const Dtype time = args_.outcomes.time.dtype;
    if (!is_flexible && grid.dtype != time && is_floating(grid.dtype) && is_floating(time) &&
        get_item_bytes(time) > 2) {
      throw_error<py::type_error>("cuts must have the dtype of time, {}; got {}",
                                  get_torch_dtype(time), get_torch_dtype(grid.dtype));
    }
    const int64_t row_count = args_.outcomes.row_count;
    const int64_t point_count = args_.log_hz.matrix.column_count - !is_flexible;
    if (is_flexible && (!grid.is_vector() || grid.shape[0] != point_count)) {
      args_.grid = grid.to_matrix(row_count, point_count);
      return;
    }
    const VectorView shared = grid.to_vector(point_count);
    args_.grid = {shared.data, row_count, point_count, 0, shared.stride, shared.dtype};
  }

  MatrixView view_grad_output(const Tensor& grad_output) const {
    const int64_t row_count = args_.outcomes.row_count, outcome_count = args_.outcomes.column_count;
    if (args_.reduction == Reduction::none && has_outcome_dimension_) {
      return backend_.reader.read("grad_output", grad_output, DtypeSet::floating)
          .to_matrix(row_count, outcome_count);
    }
    const VectorView view = read_grad_output(backend_, grad_output, args_.reduction, row_count);
    return {view.data, row_count, 1, view.stride, 0, view.dtype};
  }

  int64_t count_items() const { return args_.outcomes.row_count * args_.outcomes.column_count; }

  int64_t get_state_bytes() const {
    return entry_points_.get_state_bytes({count_items(), args_.outcomes.column_count, args_.model,
                                          log_hz_.dtype,
                                          args_.outcomes.start.dtype != Dtype::none});
  }

  const Backend& backend_;
  const LikelihoodEntryPoints& entry_points_;
  const TensorInfo log_hz_;
  const bool has_outcome_dimension_;
  LikelihoodArgs args_{};
};

int64_t get_likelihood_state_bytes(const Backend& backend, int64_t item_count,
                                   int64_t outcome_count, const std::string& model,
                                   const TorchDtype& log_hz_dtype, bool has_start) {
  return backend.get_entry_points<LikelihoodEntryPoints>().get_state_bytes(
      {item_count, outcome_count, find_hazard_model(model), get_dtype(log_hz_dtype), has_start});
}

ForwardResult run_likelihood_forward(const Backend& backend, const LikelihoodInputs& inputs,
                                     Checks checks) {
  return LikelihoodCall(backend, inputs).forward(checks);
}

Tensor run_likelihood_backward(const Backend& backend, const LikelihoodInputs& inputs,
                               const Tensor& grad_output, const Tensor& state) {
  return LikelihoodCall(backend, inputs).backward(grad_output, state);
}

}  // namespace

void bind_likelihood(py::module_& module, BackendClass& backend) {
  using py::arg;
  module.attr("MAX_LIKELIHOOD_COLUMNS") = kMaxLikelihoodColumns;
  backend
      .def("get_likelihood_state_bytes", get_likelihood_state_bytes, arg("item_count"),
           arg("outcome_count"), arg("model"), arg("log_hz_dtype"), arg("has_start"))
      .def("likelihood_forward", run_likelihood_forward, arg("inputs"), arg("checks"))
      .def("likelihood_backward", run_likelihood_backward, arg("inputs"), arg("grad_output"),
           arg("state"));
}

}  // namespace survext::binding
