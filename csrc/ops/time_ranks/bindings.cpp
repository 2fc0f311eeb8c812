// The Backend method for the time ranks of api.h. Python allocates its outputs.
#include "binding/backend.h"
#include "ops/time_ranks/api.h"

namespace survext::binding {
namespace {

// Writes the outputs of TimeRanksArgs, of which `rank` and `at_risk_counts` may be None.
void compute_time_ranks(const Backend& backend, const OutcomesObject& outcomes,
                        const Tensor& header, const std::optional<Tensor>& rank,
                        const Tensor& first_row, const std::optional<Tensor>& at_risk_counts) {
  const TensorReader& reader = backend.reader;
  TimeRanksArgs args{};
  args.outcomes = reader.read_outcomes(outcomes);
  if (args.outcomes.start.dtype != Dtype::none || args.outcomes.weight.dtype != Dtype::none) {
    throw py::value_error("start and weight must be None");
  }
  const int64_t row_count = args.outcomes.row_count;
  args.header = reader.read_array<int64_t>("header", header, Dtype::int64, 2);
  args.first_row = reader.read_array<int32_t>("first_row", first_row, Dtype::int32, row_count);
  if (rank) args.rank = reader.read_array<int32_t>("rank", *rank, Dtype::int32, row_count);
  if (at_risk_counts) {
    args.at_risk_counts = reader.read_array<double>("at_risk_counts", *at_risk_counts,
                                                    Dtype::float64, 2 * (row_count + 1));
  }
  Launch(backend).run(backend.get_entry_points<TimeRanksEntryPoints>().compute_ranks, args);
}

}  // namespace

void bind_time_ranks(py::module_&, BackendClass& backend) {
  using py::arg;
  backend.def("compute_time_ranks", compute_time_ranks, arg("outcomes"), py::kw_only(),
              arg("header"), arg("rank"), arg("first_row"), arg("at_risk_counts"));
}

}  // namespace survext::binding
