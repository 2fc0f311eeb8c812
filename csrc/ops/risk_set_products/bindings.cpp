// The Backend methods for the products of api.h. Python allocates their outputs.
#include "binding/backend.h"
#include "ops/risk_set_products/api.h"
#include "risk_sets/api.h"

namespace survext::binding {
namespace {

RiskSetsRef read_risk_sets(const Backend& backend, const Tensor& risk_sets, int64_t row_count,
                           bool has_start) {
  const int64_t bytes =
      backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(row_count, has_start);
  return {backend.read_state("risk_sets", risk_sets, bytes), row_count, has_start};
}

void list_events(const Backend& backend, const Tensor& risk_sets, bool has_start, int64_t row_count,
                 const Tensor& event_count, const Tensor& event_row, const Tensor& event_group,
                 const Tensor& is_at_risk) {
  if (row_count < 1 || row_count > kMaxRows) {
    throw_error("row_count must be from 1 to {}; got {}", kMaxRows, row_count);
  }
  const TensorReader& reader = backend.reader;
  const EventListArgs args{
      read_risk_sets(backend, risk_sets, row_count, has_start),
      reader.read_array<int64_t>("event_count", event_count, Dtype::int64, 1),
      reader.read_array<int32_t>("event_row", event_row, Dtype::int32, row_count),
      reader.read_array<int32_t>("event_group", event_group, Dtype::int32, row_count),
      reader.read_array<uint8_t>("is_at_risk", is_at_risk, Dtype::uint8, row_count)};
  Launch(backend).run(backend.get_entry_points<RiskSetProductsEntryPoints>().list_events, args);
}

RiskSetProductArgs read_product_args(const Backend& backend, const Tensor& risk_sets,
                                     bool has_start, const Tensor& row_weight,
                                     const Tensor& row_values, const Tensor& group_values) {
  const TensorReader& reader = backend.reader;
  const TensorInfo rows = reader.read("row_values", row_values, DtypeSet::floating);
  const TensorInfo groups = reader.read("group_values", group_values, DtypeSet::floating);
  const MatrixView matrix = rows.to_matrix(kAnySize, kAnySize);
  const int64_t row_count = matrix.row_count, column_count = matrix.column_count;
  const int64_t group_count = groups.to_matrix(kAnySize, column_count).row_count;
  return {read_risk_sets(backend, risk_sets, row_count, has_start),
          group_count,
          column_count,
          reader.read_array<double>("row_weight", row_weight, Dtype::float64, row_count),
          static_cast<double*>(rows.to_array(Dtype::float64, row_count * column_count)),
          static_cast<double*>(groups.to_array(Dtype::float64, group_count * column_count))};
}

// Writes `group_values`: the sums over every group's risk set or, with `groups`, over their events.
void sum_risk_sets(const Backend& backend, const Tensor& risk_sets, bool has_start,
                   const Tensor& row_weight, const Tensor& row_values, const Tensor& group_values,
                   const std::optional<Tensor>& groups) {
  const RiskSetProductArgs args =
      read_product_args(backend, risk_sets, has_start, row_weight, row_values, group_values);
  const auto& entry_points = backend.get_entry_points<RiskSetProductsEntryPoints>();
  if (!groups) return Launch(backend).run(entry_points.sum_risk_sets, args);
  const int64_t* group_indices =
      backend.reader.read_array<int64_t>("groups", *groups, Dtype::int64, args.group_count);
  Launch(backend).run(entry_points.sum_events, args, group_indices);
}

// Adds to `row_values`.
void add_span_sums(const Backend& backend, const Tensor& risk_sets, bool has_start,
                   const Tensor& row_weight, const Tensor& row_values, const Tensor& group_values) {
  const RiskSetProductArgs args =
      read_product_args(backend, risk_sets, has_start, row_weight, row_values, group_values);
  Launch(backend).run(backend.get_entry_points<RiskSetProductsEntryPoints>().add_span_sums, args);
}

}  // namespace

void bind_risk_set_products(py::module_&, BackendClass& backend) {
  using py::arg;
  backend
      .def("list_events", list_events, arg("risk_sets"), arg("has_start"), arg("row_count"),
           py::kw_only(), arg("event_count"), arg("event_row"), arg("event_group"),
           arg("is_at_risk"))
      .def("sum_risk_sets", sum_risk_sets, arg("risk_sets"), arg("has_start"), py::kw_only(),
           arg("row_weight"), arg("row_values"), arg("group_values"), arg("groups"))
      .def("add_span_sums", add_span_sums, arg("risk_sets"), arg("has_start"), py::kw_only(),
           arg("row_weight"), arg("row_values"), arg("group_values"));
}

}  // namespace survext::binding
