// Builds the risk sets: which rows are at risk at which event times. They depend on the outcomes
// alone, take O(n) memory, and are the input of every Cox form and of the concordance.
// risk_sets.h describes their layout.
#pragma once

#include "core/types.h"

namespace survext {

struct RiskSetsArgs {
  Outcomes outcomes;
  void* risk_sets;  // Output: get_bytes(row_count, has_start) bytes, beginning with a Status.
};

struct RiskSetColumnsArgs {
  OutcomeColumns outcomes;
  BlockArray risk_sets;  // Output: the risk sets of each column.
};

struct RiskSetsEntryPoints {
  int64_t (*get_bytes)(int64_t row_count, bool has_start);  // Linear in row_count.
  void (*build)(const LaunchContext&, const RiskSetsArgs&);
  // Sorts only once if the columns share `time` and `start`.
  void (*build_columns)(const LaunchContext&, const RiskSetColumnsArgs&);

  // The two steps of build_columns for cause codes. causes.h describes `pooled_causes`.
  int64_t (*get_pooled_bytes)(int64_t row_count, bool has_start);
  void (*pool_causes)(const LaunchContext&, const OutcomeColumns&, void* pooled_causes);
  void (*select_causes)(const LaunchContext&, const RiskSetColumnsArgs&, void* pooled_causes);
};

}  // namespace survext
