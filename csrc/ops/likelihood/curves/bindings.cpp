// The Backend method for the survival curves of api.h. Python allocates its output.
#include "ops/likelihood/bindings.h"
#include "ops/likelihood/curves/api.h"

namespace survext::binding {
namespace {

// A CPU thread's scratch holds all the columns of 32 items.
constexpr int64_t kMaxCurveColumns = int64_t{1} << 16;

// `grid` is (1, points) or (n, points), `entry` is (1,) or (n,), and `factor` is a float32 scalar.
void compute_survival_curves(const Backend& backend, const std::string& model, const Tensor& log_hz,
                             const Tensor& grid, const Tensor& entry, const Tensor& times,
                             bool is_relative, const std::optional<Tensor>& factor,
                             const Tensor& survival) {
  const TensorReader& reader = backend.reader;
  CurveArgs args{};
  args.model = find_hazard_model(model);
  args.is_relative = is_relative;

  const TensorInfo input = reader.read("log_hz", log_hz, DtypeSet::floating);
  args.log_hz = view_outcome_matrices(input, kAnySize);
  args.outcome_count = input.dimension_count == 3 ? input.shape[2] : 1;
  const int64_t row_count = input.shape[0], column_count = input.shape[1];
  if (column_count < 1 || column_count > kMaxCurveColumns) {
    throw_error("log_hz must have 1 to {} columns; got {}", kMaxCurveColumns, column_count);
  }

  const auto read_times = [&](const char* name, const Tensor& tensor) {
    const TensorInfo info = reader.read(name, tensor, DtypeSet::numeric);
    if (info.dimension_count == 0 || (info.dtype != Dtype::float64 && info.dtype != Dtype::int64)) {
      throw_error<py::type_error>("{} must be an array of float64 or int64", name);
    }
    return info;
  };
  const TensorInfo grid_info = read_times("grid", grid), entry_info = read_times("entry", entry),
                   times_info = read_times("times", times);
  if (grid_info.dtype != times_info.dtype || entry_info.dtype != times_info.dtype) {
    throw py::type_error("grid, entry and times must have the same dtype");
  }
  const int64_t time_count = times_info.shape[0];
  if (row_count > kMaxRows || time_count > kMaxRows || args.outcome_count > kMaxRows) {
    throw_error("the numbers of rows, times and outcomes must each be at most {}", kMaxRows);
  }
  const bool shares_grid = grid_info.shape[0] == 1, shares_entry = entry_info.shape[0] == 1;
  args.grid = grid_info.to_matrix(shares_grid ? 1 : row_count,
                                  column_count - (args.model != HazardModel::flexible));
  args.entry = entry_info.to_vector(shares_entry ? 1 : row_count);
  args.times = times_info.to_vector(time_count);
  if (shares_grid) args.grid.row_stride = 0;
  if (shares_entry) args.entry.stride = 0;
  if (factor) args.factor = reader.read_array<float>("factor", *factor, Dtype::float32, 1);

  const int64_t outcome_count = args.outcome_count, row_size = time_count * outcome_count;
  const Dtype dtype = input.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
  void* const output = reader.read_array<char>("survival", survival, dtype, row_count * row_size);
  args.survival = {{output, row_count, time_count, row_size, outcome_count, dtype}, 1};
  if (row_count * row_size == 0) return;
  Launch(backend).run(backend.get_entry_points<CurveEntryPoints>().compute_survival, args);
}

}  // namespace

void bind_curves(py::module_& module, BackendClass& backend) {
  using py::arg;
  module.attr("MAX_CURVE_COLUMNS") = kMaxCurveColumns;
  backend.def("compute_survival_curves", compute_survival_curves, arg("model"), arg("log_hz"),
              arg("grid"), arg("entry"), arg("times"), py::kw_only(), arg("is_relative"),
              arg("factor"), arg("survival"));
}

}  // namespace survext::binding
