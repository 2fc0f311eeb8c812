// The three forms of the Cox loss, the grid form's separate phases, and the baseline's jumps.

#include "ops/cox/bindings.h"

namespace survext::binding {

SURVEXT_PYTHON_TYPE(CoxInputs, "CoxInputs");

namespace {

// The matrix kernels hold column indices and slots in float32, where they must be exact.
constexpr int64_t kMaxCoxColumns = int64_t{1} << 22;

// The checked arguments of one call. In the grid form, log_hz may be a chunk of the rows.
class CoxCall {
 public:
  using Inputs = CoxInputs;

  CoxCall(const Backend& backend, const CoxInputs& inputs)
      : backend_(backend),
        log_hz_(backend.reader.read("log_hz", get_attribute(inputs, kLogHz), DtypeSet::floating)) {
    args_.outcomes = backend.reader.read_outcomes(inputs);
    args_.efron = read_option(inputs, kTiesMethod, kIsEfron);
    args_.reduction = read_reduction(inputs);
    read_form(get_attribute(inputs, kEvalTime));
    const py::object risk_sets = get_attribute(inputs, kRiskSets);
    includes_risk_sets_ = risk_sets.is_none();
    if (!includes_risk_sets_) {
      const auto& entry_points = backend.get_entry_points<RiskSetsEntryPoints>();
      args_.risk_sets = backend.read_state("risk_sets", risk_sets,
                                           entry_points.get_bytes(get_row_count(), has_start()));
    }
  }

  ForwardResult forward(Checks checks) {
    if (form_ == CoxForm::grid) log_hz_.to_matrix(get_row_count(), kAnySize);  // Not a chunk.
    const Allocation state = allocate_state();
    const LossOutput loss = allocate_loss();
    Launch launch(backend_, !checks.has_value());
    build_risk_sets(launch);
    if (form_ == CoxForm::vector) {
      launch.run(backend_.get_entry_points<CoxVectorEntryPoints>().forward, get_vector_args(),
                 loss.view);
    } else if (form_ == CoxForm::square) {
      launch.run(backend_.get_entry_points<CoxSquareEntryPoints>().forward, get_square_args(),
                 loss.view);
    } else {
      const Tensor summary = allocate_summary();
      launch.run(get_grid_entry_points().plan, args_);
      launch.run(get_grid_entry_points().accumulate, args_, get_chunk(0));
      launch.run(get_grid_entry_points().finalize, args_, loss.view);
    }
    return {loss.tensor, state.tensor, collect_status(backend_, checks, state)};
  }

  Tensor backward(const Tensor& grad_output, const Tensor& state, int64_t first_row) {
    read_state(state);
    const VectorView grad_output_view =
        read_grad_output(backend_, grad_output, args_.reduction, get_row_count());
    const AllocationLike grad(log_hz_);
    Launch launch(backend_);
    if (form_ == CoxForm::vector) {
      launch.run(backend_.get_entry_points<CoxVectorEntryPoints>().backward, get_vector_args(),
                 grad_output_view, grad.info.to_vector(kAnySize));
    } else if (form_ == CoxForm::square) {
      launch.run(backend_.get_entry_points<CoxSquareEntryPoints>().backward, get_square_args(),
                 grad_output_view, grad.info.to_matrix(kAnySize, kAnySize));
    } else {
      launch.run(get_grid_entry_points().backward, args_, get_chunk(first_row), grad_output_view,
                 grad.info.to_matrix(kAnySize, kAnySize));
    }
    return grad.tensor;
  }

  Tensor compute_log_jumps(const Tensor& state) {
    read_state(state);
    return compute_cox_log_jumps(backend_, args_);
  }

  // Returns the state, and the summary: `boundary_log_hz` followed by `interior_sums`.
  std::pair<Tensor, Tensor> plan_grid() {
    const auto plan = get_grid_entry_points().plan;
    const Tensor state = allocate_state().tensor, summary = allocate_summary();
    Launch launch(backend_);
    build_risk_sets(launch);
    launch.run(plan, args_);
    return {state, summary};
  }

  void accumulate_grid(const Tensor& state, const Tensor& summary, int64_t first_row) {
    read_state(state);
    read_summary(summary);
    Launch(backend_).run(get_grid_entry_points().accumulate, args_, get_chunk(first_row));
  }

  // Returns the loss, and the result of collect_status.
  std::pair<Tensor, int64_t> finalize_grid(const Tensor& state, const Tensor& summary,
                                           Checks checks) {
    read_state(state);
    read_summary(summary);
    const LossOutput loss = allocate_loss();
    Launch(backend_, !checks.has_value()).run(get_grid_entry_points().finalize, args_, loss.view);
    return {loss.tensor, collect_status(backend_, checks, {state, args_.state})};
  }

  // Returns the gradient summary. The rows must have been accumulated, with the dtype of log_hz.
  Tensor prepare_grid_backward(const Tensor& state, const Tensor& summary,
                               const Tensor& grad_output, int64_t first_row, int64_t row_count) {
    const auto prepare_backward = get_grid_entry_points().prepare_backward;
    read_state(state);
    read_summary(summary);
    check_row_range(first_row, row_count);
    const VectorView grad_output_view =
        read_grad_output(backend_, grad_output, args_.reduction, get_row_count());
    const Allocation gradient_summary = backend_.allocate(get_summary_size(), Dtype::float64);
    Launch(backend_).run(prepare_backward, args_, CoxGridRows{first_row, row_count, log_hz_.dtype},
                         grad_output_view, static_cast<double*>(gradient_summary.data));
    return gradient_summary.tensor;
  }

  Tensor compute_grid_gradient(const Tensor& state, const Tensor& gradient_summary,
                               int64_t first_row) {
    const auto write_gradient = get_grid_entry_points().write_gradient;
    read_state(state);
    double* const gradient_summary_data = backend_.reader.read_array<double>(
        "gradient_summary", gradient_summary, Dtype::float64, get_summary_size());
    const AllocationLike grad(log_hz_);
    Launch(backend_).run(write_gradient, args_, get_chunk(first_row), gradient_summary_data,
                         grad.info.to_matrix(kAnySize, kAnySize));
    return grad.tensor;
  }

 private:
  int64_t get_row_count() const { return args_.outcomes.row_count; }
  bool has_start() const { return args_.outcomes.start.dtype != Dtype::none; }

  void read_form(py::handle eval_time) {
    if (eval_time.is_none()) {
      form_ = log_hz_.is_vector() ? CoxForm::vector : CoxForm::square;
      if (form_ == CoxForm::vector) {
        log_hz_.to_vector(get_row_count());
        return;
      }
      args_.column_count = log_hz_.to_matrix(get_row_count(), get_row_count()).column_count;
    } else {
      form_ = CoxForm::grid;
      args_.column_count = log_hz_.to_matrix(kAnySize, kAnySize).column_count;
      if (args_.column_count == 0) throw py::value_error("log_hz must have at least 1 column");
      args_.eval_time = backend_.reader.read_constant("eval_time", eval_time, DtypeSet::numeric)
                            .to_vector(args_.column_count);
      const bool has_strata = args_.outcomes.strata.dtype != Dtype::none;
      segment_capacity_ = has_strata ? get_row_count() : args_.column_count;
    }
    if (args_.column_count > kMaxCoxColumns) {
      throw_error("log_hz must have at most {} columns; got {}", kMaxCoxColumns,
                  args_.column_count);
    }
  }

  int64_t get_total_state_bytes() const {
    return get_state_bytes(backend_, form_, get_row_count(), segment_capacity_, has_start(),
                           includes_risk_sets_);
  }

  void set_state(void* state) {
    args_.state = state;
    if (!includes_risk_sets_) return;
    args_.risk_sets = static_cast<char*>(state) +
                      get_risk_sets_offset(backend_, form_, get_row_count(), segment_capacity_);
  }

  Allocation allocate_state() {
    Allocation state = backend_.allocate_state(get_total_state_bytes());
    set_state(state.data);
    return state;
  }

  void read_state(const Tensor& state) {
    set_state(backend_.read_state("state", state, get_total_state_bytes()));
  }

  int64_t get_summary_size() const { return 2 * (get_row_count() + segment_capacity_); }

  void set_summary(void* summary) {
    args_.boundary_log_hz = static_cast<double*>(summary);
    args_.interior_sums = args_.boundary_log_hz + 2 * get_row_count();
  }

  Tensor allocate_summary() {
    const Allocation summary = backend_.allocate(get_summary_size(), Dtype::float64);
    set_summary(summary.data);
    return summary.tensor;
  }

  void read_summary(const Tensor& summary) {
    set_summary(
        backend_.reader.read_array<double>("summary", summary, Dtype::float64, get_summary_size()));
  }

  LossOutput allocate_loss() const {
    return binding::allocate_loss(backend_, args_.reduction, get_row_count(), log_hz_.dtype);
  }

  void build_risk_sets(Launch& launch) const {
    if (!includes_risk_sets_) return;
    launch.run(backend_.get_entry_points<RiskSetsEntryPoints>().build,
               RiskSetsArgs{args_.outcomes, args_.risk_sets});
  }

  CoxVectorArgs get_vector_args() const { return {args_, log_hz_.to_vector(kAnySize)}; }
  CoxSquareArgs get_square_args() const { return {args_, log_hz_.to_matrix(kAnySize, kAnySize)}; }

  const CoxGridEntryPoints& get_grid_entry_points() const {
    if (form_ != CoxForm::grid) throw py::value_error("the grid form's phases require eval_time");
    return backend_.get_entry_points<CoxGridEntryPoints>();
  }

  void check_row_range(int64_t first_row, int64_t row_count) const {
    if (first_row < 0 || row_count < 0 || first_row > get_row_count() - row_count) {
      throw_error("a chunk of {} rows at first_row = {} is outside the {} rows of the outcomes",
                  row_count, first_row, get_row_count());
    }
  }

  CoxGridChunk get_chunk(int64_t first_row) const {
    const MatrixView chunk = log_hz_.to_matrix(kAnySize, kAnySize);
    check_row_range(first_row, chunk.row_count);
    return {chunk, first_row};
  }

  const Backend& backend_;
  const TensorInfo log_hz_;
  CoxForm form_;
  CoxGridArgs args_{};  // The other forms use only its CoxArgs.
  int64_t segment_capacity_ = 0;
  bool includes_risk_sets_;
};

}  // namespace

void bind_cox(py::module_& module, BackendClass& backend) {
  using py::arg;
  module.attr("MAX_COX_COLUMNS") = kMaxCoxColumns;
  py::enum_<CoxForm>(module, "CoxForm", py::module_local())
      .value("vector", CoxForm::vector)
      .value("square", CoxForm::square)
      .value("grid", CoxForm::grid);
  backend
      .def("get_cox_state_bytes", get_state_bytes, arg("form"), arg("row_count"),
           arg("segment_capacity"), arg("has_start"), arg("includes_risk_sets"))
      .def("cox_forward", as_method(&CoxCall::forward), arg("inputs"), arg("checks"))
      .def("cox_backward", as_method(&CoxCall::backward), arg("inputs"), arg("grad_output"),
           arg("state"), arg("first_row") = 0)
      .def("compute_cox_log_jumps", as_method(&CoxCall::compute_log_jumps), arg("inputs"),
           arg("state"))
      .def("plan_cox_grid", as_method(&CoxCall::plan_grid), arg("inputs"))
      .def("accumulate_cox_grid", as_method(&CoxCall::accumulate_grid), arg("inputs"), arg("state"),
           arg("summary"), arg("first_row"))
      .def("finalize_cox_grid", as_method(&CoxCall::finalize_grid), arg("inputs"), arg("state"),
           arg("summary"), arg("checks"))
      .def("prepare_cox_grid_backward", as_method(&CoxCall::prepare_grid_backward), arg("inputs"),
           arg("state"), arg("summary"), arg("grad_output"), arg("first_row"), arg("row_count"))
      .def("compute_cox_grid_gradient", as_method(&CoxCall::compute_grid_gradient), arg("inputs"),
           arg("state"), arg("gradient_summary"), arg("first_row"));
}

}  // namespace survext::binding
