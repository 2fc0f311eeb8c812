// The jumps of the cumulative baseline hazard, from the state of a Cox forward pass.
//
// At an event group, the jump is (the sum of its events' weights) * (the mean of their inverse
// denominators). That is Breslow's or Efron's estimator, whichever method the forward pass used.
// Every event's row gets the log of its group's jump, and every other row gets -inf.
#pragma once

#include "ops/cox/baseline/api.h"
#include "ops/cox/group_loss.h"

namespace survext::SURVEXT_TARGET {

struct ComputeLogJumps {
  Outcomes outcomes;
  RiskSets risk_sets;
  CoxState state;
  double* log_jumps;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const bool is_invalid = state.header->status & kInvalid;
    const CoxState saved = state.get_saved_view(outcomes);
    const Event* const events = risk_sets.events;
    double* const output = log_jumps;
    executor.parallel_for(outcomes.row_count,
                          [=](int64_t row) { output[row] = is_invalid ? kNaN : -kInfinity; });
    executor.parallel_for_log(
        is_invalid ? 0 : risk_sets.header->event_count,
        [=](int64_t event_index) {
          const int32_t group_index = events[event_index].group_index;
          const double weight = saved.group_weights ? saved.group_weights[group_index] : 1;
          return weight * saved.mean_inverses[group_index];
        },
        [=](int64_t event_index, double log_mantissa) {
          const Event event = events[event_index];
          output[event.row] = log_mantissa - saved.log_scales[event.group_index];
        });
  }
};

template <class Device>
void run_cox_baseline(const LaunchContext& context, const CoxArgs& args, double* log_jumps) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, args.outcomes);
  // The state of every form begins with a CoxState.
  const auto state = view_layout<CoxState>(device, args.state, row_count);
  device.advise_huge_pages(log_jumps, row_count * sizeof(double));
  device.run_stage(row_count, ComputeLogJumps{args.outcomes, risk_sets, state, log_jumps});
}

template <class Device>
constexpr CoxBaselineEntryPoints kCoxBaselineEntryPoints{run_cox_baseline<Device>};

}  // namespace survext::SURVEXT_TARGET
