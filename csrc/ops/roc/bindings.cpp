// The Backend method for the ROC areas of api.h. Python allocates its outputs.
#include "binding/backend.h"
#include "ops/roc/api.h"

namespace survext::binding {
namespace {

// The rows of `row_table` are the three or four arrays of RocRows. The columns of `curves`
// (int32) and of `sums` (float64) are the fields of RocCurve and of RocSums. Writes `sums` and,
// unless it is None, `placements`.
void compute_roc_sums(const Backend& backend, const Tensor& score, const Tensor& row_table,
                      const Tensor& curves, const std::optional<Tensor>& survivor_scale,
                      double tolerance, const Tensor& sums,
                      const std::optional<Tensor>& placements) {
  const auto entry_point = backend.get_entry_points<RocEntryPoints>().compute_roc_sums;
  const TensorReader& reader = backend.reader;
  RocArgs args{};
  args.score = reader.read("score", score, DtypeSet::numeric_or_bool).to_matrix(kAnySize, kAnySize);
  const int64_t row_count = args.score.row_count;
  const TensorInfo table_info = reader.read("row_table", row_table, DtypeSet::numeric);
  const bool has_entries = table_info.to_matrix(kAnySize, row_count).row_count == 4;
  const double* const table =
      static_cast<double*>(table_info.to_array(Dtype::float64, (3 + has_entries) * row_count));
  args.rows = {table, table + row_count, table + 2 * row_count,
               has_entries ? table + 3 * row_count : nullptr};
  const TensorInfo curve_info = reader.read("curves", curves, DtypeSet::numeric);
  args.curve_count = curve_info.to_matrix(kAnySize, 4).row_count;
  args.curves = static_cast<RocCurve*>(curve_info.to_array(Dtype::int32, 4 * args.curve_count));
  // The host cannot read CUDA memory, so that kernel checks the columns itself.
  for (int64_t i = 0; backend.target != Target::cuda && i < args.curve_count; ++i) {
    if (args.curves[i].column < 0 || args.curves[i].column >= args.score.column_count) {
      throw_error("curves[{}] reads column {}, but score has {} columns", i, args.curves[i].column,
                  args.score.column_count);
    }
  }
  if (survivor_scale) {
    args.survivor_scales = reader.read_array<double>("survivor_scale", *survivor_scale,
                                                     Dtype::float64, args.curve_count);
  }
  args.tolerance = tolerance;
  args.sums = reader.read_array<RocSums>("sums", sums, Dtype::float64, 3 * args.curve_count);
  if (placements) {
    args.placements = reader.read_array<double>("placements", *placements, Dtype::float64,
                                                args.curve_count * row_count);
  }
  Launch(backend).run(entry_point, args);
}

}  // namespace

void bind_roc(py::module_&, BackendClass& backend) {
  using py::arg;
  backend.def("compute_roc_sums", compute_roc_sums, py::kw_only(), arg("score"), arg("row_table"),
              arg("curves"), arg("survivor_scale"), arg("tolerance"), arg("sums"),
              arg("placements"));
}

}  // namespace survext::binding
