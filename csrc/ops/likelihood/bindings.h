// The arguments that the bindings of the likelihoods and of their survival curves share.
#pragma once

#include "binding/backend.h"
#include "ops/likelihood/api.h"

namespace survext::binding {

inline constexpr std::pair<const char*, HazardModel> kModels[] = {
    {"flexible", HazardModel::flexible},
    {"piecewise", HazardModel::piecewise},
    {"discrete", HazardModel::discrete},
};

inline HazardModel find_hazard_model(const std::string& model) {
  for (const auto& [name, value] : kModels) {
    if (model == name) return value;
  }
  throw_error("model has the unsupported value {!r}", model);
}

// `info` is log_hz or its gradient: (n, K), or (n, K, T).
inline OutcomeMatrices view_outcome_matrices(TensorInfo info, int64_t row_count) {
  const bool has_outcome_dimension = info.dimension_count == 3;
  if (has_outcome_dimension) info.dimension_count = 2;
  return {info.to_matrix(row_count, kAnySize), has_outcome_dimension ? info.strides[2] : 0};
}

}  // namespace survext::binding
