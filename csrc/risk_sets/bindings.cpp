#include "binding/backend.h"
#include "risk_sets/api.h"

namespace survext::binding {
namespace {

int64_t get_bytes(const Backend& backend, int64_t row_count, bool has_start) {
  return backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(row_count, has_start);
}

// Returns the risk sets and their Status bits. On CUDA this synchronizes.
std::pair<Tensor, int64_t> build(const Backend& backend, const OutcomesObject& object) {
  const Outcomes outcomes = backend.reader.read_outcomes(object);
  const bool has_start = outcomes.start.dtype != Dtype::none;
  const Allocation risk_sets =
      backend.allocate_state(get_bytes(backend, outcomes.row_count, has_start));
  Launch(backend).run(backend.get_entry_points<RiskSetsEntryPoints>().build,
                      RiskSetsArgs{outcomes, risk_sets.data});
  return {risk_sets.tensor, backend.read_status(risk_sets)};
}

// Returns the risk sets of each column in turn, each of the size that `build` returns.
Tensor build_columns(const Backend& backend, const OutcomesObject& object, int64_t column_count,
                     bool has_cause_codes) {
  OutcomeColumns outcomes = backend.reader.read_outcome_columns(object, column_count);
  outcomes.has_cause_codes = has_cause_codes;
  const bool has_start = outcomes.start.dtype != Dtype::none;
  const int64_t stride_bytes = round_up_to_int64(get_bytes(backend, outcomes.row_count, has_start));
  const Allocation risk_sets = backend.allocate_state(column_count * stride_bytes);
  Launch(backend).run(backend.get_entry_points<RiskSetsEntryPoints>().build_columns,
                      RiskSetColumnsArgs{outcomes, {risk_sets.data, stride_bytes}});
  return risk_sets.tensor;
}

}  // namespace

void bind_risk_sets(py::module_&, BackendClass& backend) {
  backend.def("get_risk_sets_bytes", get_bytes, py::arg("row_count"), py::arg("has_start"))
      .def("build_risk_sets", build, py::arg("outcomes"))
      .def("build_risk_set_columns", build_columns, py::arg("outcomes"), py::arg("column_count"),
           py::arg("has_cause_codes") = false);
}

}  // namespace survext::binding
