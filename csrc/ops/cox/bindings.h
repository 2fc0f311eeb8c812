// The options and the state that the bindings of the Cox loss share.
//
// The state tensor holds the form's state and then, unless `inputs.risk_sets` is given, the risk
// sets, which the forward pass builds.
#pragma once

#include "binding/loss.h"
#include "ops/cox/baseline/api.h"
#include "ops/cox/grid/api.h"
#include "ops/cox/square/api.h"
#include "ops/cox/vector/api.h"
#include "risk_sets/api.h"

namespace survext::binding {

enum class CoxForm { vector, square, grid };

inline const Name kRiskSets("risk_sets"), kTiesMethod("ties_method");
inline constexpr std::pair<const char*, bool> kIsEfron[] = {{"efron", true}, {"breslow", false}};

inline int64_t get_form_state_bytes(const Backend& backend, CoxForm form, int64_t row_count,
                                    int64_t segment_capacity) {
  if (form == CoxForm::vector) {
    return backend.get_entry_points<CoxVectorEntryPoints>().get_state_bytes(row_count);
  }
  if (form == CoxForm::square) {
    return backend.get_entry_points<CoxSquareEntryPoints>().get_state_bytes(row_count);
  }
  return backend.get_entry_points<CoxGridEntryPoints>().get_state_bytes(row_count,
                                                                        segment_capacity);
}

// Linear in both counts, so that Python can evaluate it for symbolic sizes. The 8 bytes are the
// capacity for aligning the risk sets.
inline int64_t get_state_bytes(const Backend& backend, CoxForm form, int64_t row_count,
                               int64_t segment_capacity, bool has_start, bool includes_risk_sets) {
  const int64_t bytes = get_form_state_bytes(backend, form, row_count, segment_capacity);
  if (!includes_risk_sets) return bytes;
  return bytes + 8 +
         backend.get_entry_points<RiskSetsEntryPoints>().get_bytes(row_count, has_start);
}

// The offset of the risk sets in a state that includes them.
inline int64_t get_risk_sets_offset(const Backend& backend, CoxForm form, int64_t row_count,
                                    int64_t segment_capacity) {
  return round_up_to_int64(get_form_state_bytes(backend, form, row_count, segment_capacity));
}

// Returns the (n,) result of baseline/api.h, for the state of a forward pass.
inline Tensor compute_cox_log_jumps(const Backend& backend, const CoxArgs& args) {
  const Allocation log_jumps =
      allocate_tensor(backend.device, args.outcomes.row_count, Dtype::float64);
  Launch(backend).run(backend.get_entry_points<CoxBaselineEntryPoints>().compute_log_jumps, args,
                      static_cast<double*>(log_jumps.data));
  return log_jumps.tensor;
}

}  // namespace survext::binding
