// The Backend methods for the pair counts of api.h and grid/api.h. Python allocates their outputs.
#include "binding/backend.h"
#include "ops/concordance/grid/api.h"
#include "risk_sets/api.h"

namespace survext::binding {
namespace {

// Writes `event_sums` and, unless it is None, `partner_sums`: float64, each of shape (n, 3).
void compute_pair_sums(const Backend& backend, const Tensor& risk_sets, bool has_start,
                       bool has_strata, const Tensor& score, double tolerance, bool transitive_ties,
                       const std::optional<Tensor>& event_weight,
                       const std::optional<Tensor>& partner_weight, const Tensor& event_sums,
                       const std::optional<Tensor>& partner_sums) {
  if (!(tolerance >= 0)) throw_error("tolerance must be 0 or more; got {}", tolerance);
  const TensorReader& reader = backend.reader;
  const TensorInfo score_info = reader.read("score", score, DtypeSet::numeric_or_bool);
  ConcordanceArgs args{};
  args.score = score_info.to_vector(kAnySize);
  args.row_count = score_info.shape[0];
  args.has_start = has_start;
  args.has_strata = has_strata;
  args.risk_sets = backend.read_state(
      "risk_sets", risk_sets,
      backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(args.row_count, has_start));
  args.tolerance = tolerance;
  args.transitive_ties = transitive_ties;
  args.event_weight = reader.read_optional_vector("event_weight", event_weight, args.row_count);
  args.partner_weight =
      reader.read_optional_vector("partner_weight", partner_weight, args.row_count);
  const auto read_sums = [&](const char* name, const Tensor& sums) {
    return reader.read_array<PairSums>(name, sums, Dtype::float64, 3 * args.row_count);
  };
  args.event_sums = read_sums("event_sums", event_sums);
  if (partner_sums) args.partner_sums = read_sums("partner_sums", *partner_sums);
  Launch(backend).run(backend.get_entry_points<ConcordanceEntryPoints>().compute_pair_sums, args);
}

// Writes `totals`: float64, of shape (T, 3). `score` and the weights have shape (n, T).
void compute_pair_totals(const Backend& backend, const Tensor& risk_sets, bool has_start,
                         bool has_strata, const Tensor& score, double tolerance,
                         const std::optional<Tensor>& event_weight,
                         const std::optional<Tensor>& partner_weight, const Tensor& totals) {
  if (!(tolerance >= 0)) throw_error("tolerance must be 0 or more; got {}", tolerance);
  const TensorReader& reader = backend.reader;
  ConcordanceColumnsArgs args{};
  args.score = reader.read("score", score, DtypeSet::numeric_or_bool).to_matrix(kAnySize, kAnySize);
  const int64_t row_count = args.score.row_count, column_count = args.score.column_count;
  if (column_count == 0) throw py::value_error("score must have at least 1 column");
  const int64_t stride_bytes = round_up_to_int64(
      backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(row_count, has_start));
  args.has_start = has_start;
  args.has_strata = has_strata;
  args.risk_sets = {backend.read_state("risk_sets", risk_sets, column_count * stride_bytes),
                    stride_bytes};
  args.tolerance = tolerance;
  const auto read_weight = [&](const char* name, const std::optional<Tensor>& weight) {
    if (!weight) return MatrixView{};
    return reader.read(name, *weight, DtypeSet::numeric_or_bool).to_matrix(row_count, column_count);
  };
  args.event_weight = read_weight("event_weight", event_weight);
  args.partner_weight = read_weight("partner_weight", partner_weight);
  args.totals = reader.read_array<PairSums>("totals", totals, Dtype::float64, 3 * column_count);
  Launch(backend).run(backend.get_entry_points<ConcordanceEntryPoints>().compute_pair_totals, args);
}

// Writes `slots`: int64, of shape (2, n).
void copy_risk_spans(const Backend& backend, const Tensor& risk_sets, bool has_start,
                     int64_t row_count, const Tensor& slots) {
  RiskSpansArgs args{};
  args.row_count = row_count;
  args.has_start = has_start;
  args.slots = backend.reader.read_array<int64_t>("slots", slots, Dtype::int64, 2 * row_count);
  args.risk_sets = backend.read_state(
      "risk_sets", risk_sets,
      backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(row_count, has_start));
  Launch(backend).run(backend.get_entry_points<ConcordanceGridEntryPoints>().copy_risk_spans, args);
}

// The tensors are those of InteriorPairsArgs. The values of the indices are not checked.
void compute_interior_pair_sums(
    const Backend& backend, const Tensor& score, const std::optional<Tensor>& score_row,
    double tolerance, const Tensor& first_cell, const Tensor& end_cell,
    const std::optional<Tensor>& partner_weight, const Tensor& cell_column,
    const Tensor& event_cell, const Tensor& event_score, const std::optional<Tensor>& event_weight,
    const Tensor& partner_sums, const std::optional<Tensor>& event_sums) {
  if (!(tolerance >= 0)) throw_error("tolerance must be 0 or more; got {}", tolerance);
  const TensorReader& reader = backend.reader;
  const auto read_indices = [&](const char* name, const Tensor& indices, int64_t count) {
    return reader.read_array<int64_t>(name, indices, Dtype::int64, count);
  };
  InteriorPairsArgs args{};
  args.score = reader.read("score", score, DtypeSet::numeric_or_bool).to_matrix(kAnySize, kAnySize);
  const int64_t row_count = args.score.row_count;
  if (score_row)
    args.score_row = {read_indices("score_row", *score_row, row_count), 1, Dtype::int64};
  args.tolerance = tolerance;
  args.first_cell = read_indices("first_cell", first_cell, row_count);
  args.end_cell = read_indices("end_cell", end_cell, row_count);
  args.partner_weight = reader.read_optional_vector("partner_weight", partner_weight, row_count);
  const TensorInfo column_info = reader.read("cell_column", cell_column, DtypeSet::numeric);
  column_info.to_vector(kAnySize);
  args.cell_count = column_info.shape[0];
  args.cell_column = read_indices("cell_column", cell_column, args.cell_count);
  const TensorInfo event_info = reader.read("event_score", event_score, DtypeSet::numeric_or_bool);
  args.event_score = event_info.to_vector(kAnySize);
  args.event_count = event_info.shape[0];
  if (args.cell_count < 1 || args.cell_count > args.event_count) {
    throw_error("there must be from 1 to {} cells; got {}", args.event_count, args.cell_count);
  }
  args.event_cell = read_indices("event_cell", event_cell, args.event_count);
  args.event_weight = reader.read_optional_vector("event_weight", event_weight, args.event_count);
  args.partner_sums =
      reader.read_array<PairSums>("partner_sums", partner_sums, Dtype::float64, 3 * row_count);
  if (event_sums) {
    args.event_sums = reader.read_array<PairSums>("event_sums", *event_sums, Dtype::float64,
                                                  3 * args.event_count);
  }
  Launch(backend).run(
      backend.get_entry_points<ConcordanceGridEntryPoints>().compute_interior_pair_sums, args);
}

}  // namespace

void bind_concordance(py::module_&, BackendClass& backend) {
  using py::arg;
  backend.def("compute_pair_sums", compute_pair_sums, py::kw_only(), arg("risk_sets"),
              arg("has_start"), arg("has_strata"), arg("score"), arg("tolerance"),
              arg("transitive_ties"), arg("event_weight"), arg("partner_weight"), arg("event_sums"),
              arg("partner_sums"));
  backend.def("compute_pair_totals", compute_pair_totals, py::kw_only(), arg("risk_sets"),
              arg("has_start"), arg("has_strata"), arg("score"), arg("tolerance"),
              arg("event_weight"), arg("partner_weight"), arg("totals"));
  backend.def("copy_risk_spans", copy_risk_spans, py::kw_only(), arg("risk_sets"), arg("has_start"),
              arg("row_count"), arg("slots"));
  backend.def("compute_interior_pair_sums", compute_interior_pair_sums, py::kw_only(), arg("score"),
              arg("score_row"), arg("tolerance"), arg("first_cell"), arg("end_cell"),
              arg("partner_weight"), arg("cell_column"), arg("event_cell"), arg("event_score"),
              arg("event_weight"), arg("partner_sums"), arg("event_sums"));
}

}  // namespace survext::binding
