// Builds the risk sets, whose layout is in risk_sets.h, from Outcomes in any row order.
//
// The steps are encode_endpoints, sort_endpoints and build_event_groups. If there are few distinct
// keys, a counting sort replaces the last two. An invalid row sets Status bits in the header and is
// masked, so the result is always well formed.
#pragma once

#include <initializer_list>

#include "risk_sets/api.h"
#include "risk_sets/causes.h"
#include "risk_sets/counting_sort.h"
#include "risk_sets/shared_order.h"

namespace survext::SURVEXT_TARGET {

struct BuildRiskSets {
  enum class Algorithm { radix_sort, counting_sort };

  Outcomes outcomes;
  RiskSets risk_sets;
  SortScratch scratch;

  template <class Executor>
  SURVEXT_INLINE Algorithm select_algorithm(Executor& executor, const SortKey& key) const {
    return executor.is_enabled(kCountingSort) && has_few_keys(key, risk_sets.endpoint_count)
               ? Algorithm::counting_sort
               : Algorithm::radix_sort;
  }

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const CodeRange range =
        encode_endpoints</*kAllowsStartAndWeight=*/true>(executor, outcomes, scratch);
    const SortKey key(range, outcomes, scratch.time_codes);
    const int64_t status = range.status;
    if constexpr (Executor::kHasFastPaths) {
      const bool has_start = is_present(outcomes.start);
      if (select_algorithm(executor, key) == Algorithm::counting_sort) {
        return has_start ? build_by_counting_sort<true>(executor, key, scratch, risk_sets, status)
                         : build_by_counting_sort<false>(executor, key, scratch, risk_sets, status);
      }
    }
    sort_endpoints(executor, outcomes, key, scratch, risk_sets.endpoints, risk_sets.flags);
    group_sorted_events(executor, outcomes, risk_sets, scratch.time_codes, status);
  }
};

inline int64_t get_risk_sets_bytes(int64_t row_count, bool has_start) {
  return get_workspace_bytes<RiskSets>(row_count, has_start);
}

template <class Device>
void run_build_risk_sets(const LaunchContext& context, const RiskSetsArgs& args) {
  const Device device(context);
  const Outcomes& outcomes = args.outcomes;
  const auto risk_sets = view_risk_sets(device, args.risk_sets, outcomes);
  const auto scratch = allocate_workspace<SortScratch>(device, risk_sets.endpoint_count);
  device.advise_huge_pages(args.risk_sets,
                           get_risk_sets_bytes(outcomes.row_count, is_present(outcomes.start)));
  device.run_stage(risk_sets.endpoint_count, BuildRiskSets{outcomes, risk_sets, scratch});
}

// What the stages of all the columns have in common.
struct RiskSetColumns {
  OutcomeColumns outcomes;
  BlockArray risk_sets, scratch;
  SharedOrder order{};  // Only if shares_order().

  bool shares_order() const { return is_shared(outcomes.time) && is_shared(outcomes.start); }

  SURVEXT_INLINE BuildRiskSets get_views(int64_t column, int worker) const {
    prefetch_next_block(risk_sets, column, outcomes.column_count);
    const RiskSets view = view_risk_sets_at(risk_sets, column, outcomes);
    return {get_column(outcomes, column), view,
            view_layout_at<SortScratch>(scratch, worker, view.endpoint_count)};
  }
};

struct SortEachColumn : RiskSetColumns {
  using Stage = BuildRiskSets;

  SURVEXT_INLINE Stage get_stage(int64_t column, int worker) const {
    return get_views(column, worker);
  }
};

struct ReorderEachColumn : RiskSetColumns {
  using Stage = BuildFromSharedOrder;

  SURVEXT_INLINE Stage get_stage(int64_t column, int worker) const {
    const BuildRiskSets views = get_views(column, worker);
    return {views.outcomes, views.risk_sets, views.scratch, order};
  }
};

inline int64_t get_pooled_causes_bytes(int64_t row_count, bool has_start) {
  return get_workspace_bytes<PooledCauses>(row_count, has_start);
}

template <class Device>
void run_pool_causes(const LaunchContext& context, const OutcomeColumns& columns, void* memory) {
  const Device device(context);
  Outcomes outcomes = get_column(columns, 0);
  const int64_t row_count = outcomes.row_count, cause_count = columns.column_count;
  const bool has_start = is_present(outcomes.start);
  const auto pooled = view_layout<PooledCauses>(device, memory, row_count, has_start);
  device.advise_huge_pages(memory, get_pooled_causes_bytes(row_count, has_start));
  const int64_t endpoint_count = pooled.risk_sets.endpoint_count;
  device.run_stage(row_count, ReadRowCauses{outcomes, static_cast<int32_t>(cause_count), pooled});
  outcomes.event = {pooled.is_event, 1, Dtype::uint8};
  const auto sort_scratch = allocate_workspace<SortScratch>(device, endpoint_count);
  device.run_stage(endpoint_count, BuildRiskSets{outcomes, pooled.risk_sets, sort_scratch});
}

template <class Device>
void run_select_causes(const LaunchContext& context, const RiskSetColumnsArgs& args, void* memory) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count, cause_count = args.outcomes.column_count;
  const bool has_start = is_present(args.outcomes.start);
  const auto pooled = view_layout<PooledCauses>(device, memory, row_count, has_start);
  const int64_t endpoint_count = pooled.risk_sets.endpoint_count;
  device.run_stage(row_count, GatherEventCauses{pooled});
  prepare_layouts<RiskSets>(device, args.risk_sets, cause_count, row_count, has_start);
  const int worker_count = device.get_worker_count(endpoint_count, cause_count);
  const BlockArray counts = allocate_layouts<CauseCounts>(device, worker_count, row_count);
  device.run_batch(endpoint_count, cause_count,
                   SelectEachCause{pooled, args.outcomes, args.risk_sets, counts});
}

// Does the work that the columns share. The caller sets the result's `risk_sets`.
template <class Device>
RiskSetColumns prepare_columns(const Device& device, OutcomeColumns outcomes) {
  const int64_t endpoint_count = get_endpoint_count(outcomes.row_count, is_present(outcomes.start));
  for (MatrixView* matrix : {&outcomes.event, &outcomes.time, &outcomes.start, &outcomes.weight}) {
    *matrix = gather_columns(device, *matrix);
  }
  const int worker_count = device.get_worker_count(endpoint_count, outcomes.column_count);
  RiskSetColumns columns{
      outcomes, {}, allocate_layouts<SortScratch>(device, worker_count, endpoint_count)};
  if (columns.shares_order()) {
    columns.order = allocate_workspace<SharedOrder>(device, endpoint_count);
    const auto scratch = view_layout_at<SortScratch>(columns.scratch, 0, endpoint_count);
    device.run_stage(endpoint_count,
                     SortSharedTimes(get_column(outcomes, 0), columns.order, scratch));
  }
  return columns;
}

template <class Device>
void run_build_risk_set_columns(const LaunchContext& context, const RiskSetColumnsArgs& args) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count, column_count = args.outcomes.column_count;
  const bool has_start = is_present(args.outcomes.start);
  const int64_t endpoint_count = get_endpoint_count(row_count, has_start);
  if (args.outcomes.has_cause_codes) {
    void* const pooled_causes = device.allocate(get_pooled_causes_bytes(row_count, has_start));
    run_pool_causes<Device>(context, args.outcomes, pooled_causes);
    return run_select_causes<Device>(context, args, pooled_causes);
  }
  RiskSetColumns columns = prepare_columns(device, args.outcomes);
  columns.risk_sets = args.risk_sets;
  prepare_layouts<RiskSets>(device, args.risk_sets, column_count, row_count, has_start);
  if (columns.shares_order()) {
    device.run_batch(endpoint_count, column_count, ReorderEachColumn{columns});
  } else {
    device.run_batch(endpoint_count, column_count, SortEachColumn{columns});
  }
}

template <class Device>
constexpr RiskSetsEntryPoints kRiskSetsEntryPoints{
    get_risk_sets_bytes,     run_build_risk_sets<Device>, run_build_risk_set_columns<Device>,
    get_pooled_causes_bytes, run_pool_causes<Device>,     run_select_causes<Device>};

}  // namespace survext::SURVEXT_TARGET
