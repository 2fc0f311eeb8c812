// The Python module: the status bits, the Backend class, and each operator's methods on it.
//
// After a change to any signature, run `python -m tests.support.generate_stub` to update _core.pyi.

#include "binding/backend.h"
#include "binding/block_cache.h"

#ifndef SURVEXT_MODULE
#define SURVEXT_MODULE _core
#endif

namespace survext::binding {

// Each is defined in its operator's bindings.cpp.
using BindOperator = void(py::module_&, BackendClass&);
BindOperator bind_cox_columns, bind_curves, bind_fine_gray;
BindOperator bind_risk_sets, bind_cox, bind_likelihood, bind_weibull, bind_time_ranks,
    bind_risk_set_products, bind_concordance, bind_roc;

namespace {

void bind_status(py::module_& module) {
  py::enum_<Status>(module, "Status", py::module_local())
      .value("invalid", kInvalid)
      .value("late_grid", kLateGrid)
      .value("invalid_weight", kInvalidWeight)
      .value("invalid_event", kInvalidEvent)
      .value("invalid_time", kInvalidTime)
      .value("non_finite_start", kNonFiniteStart)
      .value("start_after_time", kStartAfterTime)
      .value("event_at_start", kEventAtStart)
      .value("invalid_strata", kInvalidStrata)
      .value("weight_out_of_range", kWeightOutOfRange)
      .value("inexact_time", kInexactTime)
      .value("non_finite_grid", kNonFiniteGrid)
      .value("unsorted_grid", kUnsortedGrid)
      .value("negative_grid", kNegativeGrid)
      .value("nan_term", kNanTerm)
      .value("event_at_zero", kEventAtZero)
      .value("invalid_time_upper", kInvalidTimeUpper)
      .value("invalid_cuts", kInvalidCuts)
      .value("invalid_interval", kInvalidInterval)
      .value("invalid_first_interval", kInvalidFirstInterval)
      .value("invalid_cause", kInvalidCause);
  module.attr("STATUS_BIT_COUNT") = kStatusBitCount;
}

void bind_fast_paths(py::module_& module) {
  py::enum_<FastPath>(module, "FastPath", py::module_local())
      .value("counting_sort", kCountingSort)
      .value("static_outcome_dtypes", kStaticOutcomeDtypes)
      .value("plain_values", kPlainValues)
      .value("static_dtypes", kStaticDtypes)
      .value("group_table", kGroupTable)
      .value("untied_events", kUntiedEvents)
      .value("short_columns", kShortColumns);
}

void bind_module(py::module_& module) {
  initialize_torch_api();
  module.attr("MAX_ROWS") = kMaxRows;
#ifdef SURVEXT_WITH_CUDA
  module.attr("CUDA_VERSION") = SURVEXT_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = SURVEXT_CUDA_ARCHITECTURES;
#else
  module.attr("CUDA_VERSION") = "";
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
  module.attr("CUDA_CANDIDATE_COUNT") = kCudaCandidateCount;
  bind_status(module);
  bind_fast_paths(module);
  bind_block_cache(module);
  BackendClass backend = bind_backend(module);
  bind_risk_sets(module, backend);
  bind_cox(module, backend);
  bind_cox_columns(module, backend);
  bind_fine_gray(module, backend);
  bind_likelihood(module, backend);
  bind_curves(module, backend);
  bind_weibull(module, backend);
  bind_time_ranks(module, backend);
  bind_risk_set_products(module, backend);
  bind_concordance(module, backend);
  bind_roc(module, backend);
}

}  // namespace
}  // namespace survext::binding

// Mutable state that threads share needs a critical section, as in binding/block_cache.cpp.
PYBIND11_MODULE(SURVEXT_MODULE, module, pybind11::mod_gil_not_used()) {
  survext::binding::bind_module(module);
}
