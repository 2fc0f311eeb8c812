// The stages of the Weibull loss. The forward pass saves each row's two derivatives, so the
// backward pass only scales them.
#pragma once

#include "core/workspace.h"
#include "ops/weibull/terms.h"

namespace survext::SURVEXT_TARGET {

template <class opmath_t>
struct WeibullState {
  static constexpr int64_t kPadding = 16;  // For the last SIMD vector.

  LossHeader* header;
  opmath_t *scale_derivatives, *shape_derivatives;  // Of each row's unweighted term.

  WeibullState(Arena& arena, int64_t row_count)
      : header(arena.allocate<LossHeader>(1)),
        scale_derivatives(arena.allocate<opmath_t>(row_count + kPadding)),
        shape_derivatives(arena.allocate<opmath_t>(row_count + kPadding)) {}
};

// The row pass, which cpu.cpp and cuda.cu define with the member
//
//   template <class opmath_t, class Executor>
//   static LossSums run(Executor&, const WeibullArgs&, const WeibullState<opmath_t>&, loss)
//
// It saves the derivatives, and writes each weighted term to `loss` under Reduction::none.
struct WeibullRowPass;

template <class opmath_t, class RowPass = WeibullRowPass>
struct WeibullForward {
  WeibullArgs args;
  WeibullState<opmath_t> state;
  VectorView loss;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const LossSums sums = RowPass::run(executor, args, state, loss);
    finalize_loss(executor, sums, sums.weight, args.reduction, args.outcomes.row_count, loss,
                  state.header);
  }
};

template <class opmath_t>
struct WeibullBackward {
  WeibullArgs args;
  WeibullState<opmath_t> state;
  VectorView grad_output;
  MatrixView grad;

  template <class Executor>
  SURVEXT_INLINE void operator()(Executor& executor) const {
    const TermGradient get_term_gradient(grad_output, args.reduction, state.header);
    const opmath_t unused_gradient = get_unused_gradient(state.header);
    // The derivative 0 stays 0 for a masked row, and for a grad_output that is not finite.
    const auto scale = [=](opmath_t derivative, opmath_t factor) {
      return derivative * (derivative != 0 ? factor : unused_gradient);
    };
    if constexpr (Executor::kHasFastPaths) {
      if (get_element_size(grad.dtype) == sizeof(opmath_t) && grad.column_count == 2 &&
          grad.column_stride == 1 && grad.row_stride == 2 && args.reduction != Reduction::none &&
          !is_present(args.outcomes.weight)) {
        const opmath_t factor = get_term_gradient(0);
        return executor.parallel_for(grad.row_count, [=, *this](int64_t row) {
          opmath_t* const elements = static_cast<opmath_t*>(grad.data) + 2 * row;
          elements[0] = scale(state.scale_derivatives[row], factor);
          elements[1] = scale(state.shape_derivatives[row], factor);
        });
      }
    }
    executor.parallel_for(grad.row_count, [=, *this](int64_t row) {
      const opmath_t factor = get_term_gradient(row) * read_weight(args.outcomes, row);
      const int64_t index = get_flat_index(grad, row, 0);
      write(flatten(grad), index, scale(state.scale_derivatives[row], factor));
      if (grad.column_count == 1) return;
      write(flatten(grad), index + grad.column_stride, scale(state.shape_derivatives[row], factor));
    });
  }
};

inline int64_t get_weibull_state_bytes(int64_t row_count, Dtype log_params_dtype) {
  return log_params_dtype == Dtype::float64 ? get_workspace_bytes<WeibullState<double>>(row_count)
                                            : get_workspace_bytes<WeibullState<float>>(row_count);
}

// Runs Stage<opmath_t>{args, state, views...}.
template <template <class...> class Stage, class Device, class... Views>
void run_weibull_stage(const LaunchContext& context, const WeibullArgs& args,
                       const Views&... views) {
  const Device device(context);
  const int64_t row_count = args.outcomes.row_count;
  const auto run_stage = [&](auto value) {
    using opmath_t = decltype(value);
    const auto state = view_layout<WeibullState<opmath_t>>(device, args.state, row_count);
    device.run_stage(row_count, Stage<opmath_t>{args, state, views...});
  };
  if (args.log_params.dtype == Dtype::float64) run_stage(double{});
  else run_stage(float{});
}

template <class Device>
constexpr WeibullEntryPoints kWeibullEntryPoints{
    get_weibull_state_bytes, run_weibull_stage<WeibullForward, Device, VectorView>,
    run_weibull_stage<WeibullBackward, Device, VectorView, MatrixView>};

}  // namespace survext::SURVEXT_TARGET
