"""The areas under many weighted ROC curves of the same rows. csrc/ops/roc defines them."""

from torch import Tensor

from survext._backend.launch import get_backend
from survext.ops._library import add_direct_path, define_operator


def _allocate_outputs(
    score: Tensor, row_table: Tensor, curves: Tensor, include_placements: bool, *other_args: object
) -> tuple[Tensor, Tensor]:
    curve_count = curves.shape[0]
    return (
        row_table.new_empty(curve_count, 3),
        row_table.new_empty(curve_count * include_placements, score.shape[0]),
    )


def _run_kernel(
    score: Tensor,
    row_table: Tensor,
    curves: Tensor,
    include_placements: bool,
    survivor_scale: Tensor | None,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    sums, placements = _allocate_outputs(score, row_table, curves, include_placements)
    get_backend(score).compute_roc_sums(
        score=score,
        row_table=row_table.contiguous(),
        curves=curves.contiguous(),
        survivor_scale=None if survivor_scale is None else survivor_scale.contiguous(),
        tolerance=tolerance,
        sums=sums,
        placements=placements if include_placements else None,
    )
    return sums, placements


roc_sums_operator = define_operator(
    "roc_sums(Tensor score, Tensor row_table, Tensor curves, bool include_placements, "
    "Tensor? survivor_scale, float tolerance) -> (Tensor, Tensor)",
    _run_kernel,
    _allocate_outputs,
)
_call_roc_sums = add_direct_path(roc_sums_operator, _run_kernel)


def compute_roc_sums(
    score: Tensor,
    row_table: Tensor,
    *,
    curves: Tensor,
    survivor_scale: Tensor | None,
    tolerance: float,
    include_placements: bool,
) -> tuple[Tensor, Tensor]:
    """Scores K curves. All tensors are on one device, which has kernels.

    Args:
        score: (n, columns).
        row_table: (3, n) or (4, n): each row's time rank; its weight after that rank, which is
            negative for a control; its weight as a survivor; and optionally its entry index.
        curves: (K, 4): the column of `score`, the first rank of a case and of a survivor, and the
            last entry index of a survivor.
        survivor_scale: (K,), float64: the factor of the survivors' weights. None is 1.
        tolerance: Sorted scores are tied when each adjacent difference is at most this.
        include_placements: Whether to compute the placement values.

    Returns:
        The sums, (K, 3): the weighted area, the cases' weight and the controls' weight. And the
        placement values, (K, n), or (0, n) without `include_placements`.
    """
    sums, placements = _call_roc_sums(
        score, row_table.double(), curves.int(), include_placements, survivor_scale, tolerance
    )
    return sums, placements
