// The vector form of the Cox loss for each column of an (n, T) log_hz.
//
// The state tensor is the states of T calls of the vector form, one after another. So is
// `inputs.risk_sets`, unless it is the risk sets of one outcome that all the columns share. For
// the scalar loss of many outcomes on the CPU, the state is only the gradient (fused_columns.h).

#include "ops/cox/bindings.h"
#include "ops/cox/cause_table/api.h"

namespace survext::binding {

SURVEXT_PYTHON_TYPE(CoxColumnsInputs, "CoxColumnsInputs");

namespace {

const Name kCombination("combination");
constexpr std::pair<const char*, Combination> kCombinations[] = {
    {"outcomes", Combination::average},
    {"separate", Combination::separate},
    {"causes", Combination::pooled},
};

// The checked arguments of one call.
class CoxColumnsCall {
 public:
  CoxColumnsCall(const Backend& backend, const CoxColumnsInputs& inputs)
      : backend_(backend),
        log_hz_(backend.reader.read("log_hz", get_attribute(inputs, kLogHz), DtypeSet::floating)) {
    column_count_ = log_hz_.to_matrix(kAnySize, kAnySize).column_count;
    args_.outcomes = backend.reader.read_outcome_columns(inputs, column_count_);
    row_count_ = args_.outcomes.row_count;
    args_.log_hz = log_hz_.to_matrix(row_count_, column_count_);
    args_.efron = read_option(inputs, kTiesMethod, kIsEfron);
    args_.reduction = read_reduction(inputs);
    args_.combination = read_option(inputs, kCombination, kCombinations);
    args_.outcomes.has_cause_codes = args_.combination == Combination::pooled;
    const bool has_start = args_.outcomes.start.dtype != Dtype::none;
    const py::object risk_sets = get_attribute(inputs, kRiskSets);
    includes_risk_sets_ = risk_sets.is_none();
    args_.states.stride_bytes = round_up_to_int64(
        get_state_bytes(backend, CoxForm::vector, row_count_, 0, has_start, includes_risk_sets_));
    if (includes_risk_sets_) return;
    const int64_t bytes = round_up_to_int64(
        backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(row_count_, has_start));
    const bool is_shared =
        args_.outcomes.event.column_count == 1 && !args_.outcomes.has_cause_codes;
    args_.risk_sets = {
        backend.read_state("risk_sets", risk_sets, (is_shared ? 1 : column_count_) * bytes),
        is_shared ? 0 : bytes};
  }

  ForwardResult forward(Checks checks) {
    const Allocation state = backend_.allocate_state(get_total_state_bytes());
    set_state(state.data);
    const Allocation status = backend_.allocate_state(sizeof(int64_t));
    const auto [loss, loss_view] = allocate_losses();
    Launch launch(backend_, !checks.has_value());
    if (is_fused()) {
      launch.run(backend_.get_cpu_entry_points<CoxFusedColumnsEntryPoints>().forward, args_,
                 view_saved_gradient(), VectorView{loss_view.data, 0, loss_view.dtype},
                 static_cast<int64_t*>(status.data));
      return {loss, state.tensor, collect_status(backend_, checks, status)};
    }
    if (allows_cause_table()) {
      if (try_cause_table(launch, loss_view)) {
        *static_cast<int64_t*>(status.data) = 0;
        return {loss, state.tensor, collect_status(backend_, checks, status)};
      }
    } else if (includes_risk_sets_) {
      launch.run(backend_.get_entry_points<RiskSetsEntryPoints>().build_columns,
                 RiskSetColumnsArgs{args_.outcomes, args_.risk_sets});
    }
    launch.run(backend_.get_entry_points<CoxVectorEntryPoints>().forward_columns, args_, loss_view,
               static_cast<int64_t*>(status.data));
    return {loss, state.tensor, collect_status(backend_, checks, status)};
  }

  Tensor backward(const Tensor& grad_output, const Tensor& state) {
    set_state(backend_.read_state("state", state, get_total_state_bytes()));
    const MatrixView grad_output_view =
        view_losses(backend_.reader.read("grad_output", grad_output, DtypeSet::floating));
    const AllocationLike grad(log_hz_);
    const MatrixView grad_view = grad.info.to_matrix(row_count_, column_count_);
    Launch launch(backend_);
    if (is_fused()) {
      launch.run(backend_.get_cpu_entry_points<CoxFusedColumnsEntryPoints>().backward,
                 view_saved_gradient(),
                 VectorView{grad_output_view.data, 0, grad_output_view.dtype}, grad_view);
      return grad.tensor;
    }
    bool is_done = false;
    if (allows_cause_table()) {
      launch.run(backend_.get_cpu_entry_points<CauseTableEntryPoints>().try_backward, args_,
                 VectorView{grad_output_view.data, 0, grad_output_view.dtype}, grad_view, &is_done);
    }
    if (!is_done) {
      launch.run(backend_.get_entry_points<CoxVectorEntryPoints>().backward_columns, args_,
                 grad_output_view, grad_view);
    }
    return grad.tensor;
  }

 private:
  // get_state_size in survext/ops/cox_columns.py has the same condition.
  bool is_fused() const {
    return args_.combination == Combination::average && args_.reduction != Reduction::none &&
           backend_.target != Target::cuda;
  }

  MatrixView view_saved_gradient() const {
    const Dtype dtype = log_hz_.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
    return {args_.states.data, row_count_, column_count_, 1, row_count_, dtype};
  }

  bool allows_cause_table() const {
    return args_.outcomes.has_cause_codes && includes_risk_sets_ && backend_.target != Target::cuda;
  }

  // Returns whether the fast path has computed the loss. If not, this builds the risk sets.
  bool try_cause_table(Launch& launch, const MatrixView& loss) const {
    const auto& risk_sets = backend_.get_entry_points<RiskSetsEntryPoints>();
    const Allocation pooled = backend_.allocate_state(
        risk_sets.get_pooled_bytes(row_count_, args_.outcomes.start.dtype != Dtype::none));
    launch.run(risk_sets.pool_causes, args_.outcomes, pooled.data);
    bool is_done = false;
    launch.run(backend_.get_cpu_entry_points<CauseTableEntryPoints>().try_forward, args_,
               pooled.data, VectorView{loss.data, 0, loss.dtype}, &is_done);
    if (!is_done) {
      launch.run(risk_sets.select_causes, RiskSetColumnsArgs{args_.outcomes, args_.risk_sets},
                 pooled.data);
    }
    return is_done;
  }

  int64_t get_total_state_bytes() const {
    if (!is_fused()) return column_count_ * args_.states.stride_bytes;
    return row_count_ * column_count_ * get_item_bytes(view_saved_gradient().dtype);
  }

  void set_state(void* state) {
    args_.states.data = state;
    if (!includes_risk_sets_ || is_fused()) return;
    const int64_t offset = get_risk_sets_offset(backend_, CoxForm::vector, row_count_, 0);
    args_.risk_sets = {static_cast<char*>(state) + offset, args_.states.stride_bytes};
  }

  // For the loss or its grad_output, of shape (n, T), (T,) or ().
  MatrixView view_losses(const TensorInfo& info) const {
    if (args_.reduction == Reduction::none) return info.to_matrix(row_count_, column_count_);
    const bool is_separate = args_.combination == Combination::separate;
    const VectorView row = is_separate ? info.to_vector(column_count_) : info.to_scalar();
    return {row.data, 1, is_separate ? column_count_ : 1, 0, row.stride, row.dtype};
  }

  std::pair<Tensor, MatrixView> allocate_losses() const {
    const bool has_terms = args_.reduction == Reduction::none;
    const bool is_scalar = !has_terms && args_.combination != Combination::separate;
    const Tensor loss = allocate_loss(backend_, is_scalar ? Reduction::sum : Reduction::none,
                                      (has_terms ? row_count_ : 1) * column_count_, log_hz_.dtype)
                            .tensor;
    // Autograd would forbid in-place operations on a view.
    if (has_terms) loss.attr("resize_")(row_count_, column_count_);
    return {loss, view_losses(backend_.reader.read("loss", loss, DtypeSet::floating))};
  }

  const Backend& backend_;
  const TensorInfo log_hz_;
  int64_t row_count_, column_count_;
  CoxColumnsArgs args_{};
  bool includes_risk_sets_;
};

ForwardResult run_cox_columns_forward(const Backend& backend, const CoxColumnsInputs& inputs,
                                      Checks checks) {
  return CoxColumnsCall(backend, inputs).forward(checks);
}

Tensor run_cox_columns_backward(const Backend& backend, const CoxColumnsInputs& inputs,
                                const Tensor& grad_output, const Tensor& state) {
  return CoxColumnsCall(backend, inputs).backward(grad_output, state);
}

}  // namespace

void bind_cox_columns(py::module_&, BackendClass& backend) {
  using py::arg;
  backend.def("cox_columns_forward", run_cox_columns_forward, arg("inputs"), arg("checks"))
      .def("cox_columns_backward", run_cox_columns_backward, arg("inputs"), arg("grad_output"),
           arg("state"));
}

}  // namespace survext::binding
