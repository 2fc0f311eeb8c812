"""Detects pandas columns that hold the same rows in different orders."""

from typing import Any

from torch import Tensor


def _is_reordering(index: Any, other: Any) -> bool:
    if len(index) != len(other) or index.nlevels != other.nlevels or index.equals(other):
        return False
    return bool(index.isin(other).all() and other.isin(index).all())


def validate_row_order(**columns: Any) -> None:
    """Raises ValueError if the index of one Series or DataFrame is a reordering of another's.

    Rows are matched by position, whereas pandas would align these by index. Indexes with different
    values, as after `reset_index` on a subset, say nothing about the order and are accepted.
    """
    indexes: dict[str, Any] = {}
    for name, values in columns.items():
        if values is None or isinstance(values, Tensor) or not hasattr(values, "iloc"):
            continue
        for other_name, other_index in indexes.items():
            if _is_reordering(values.index, other_index):
                raise ValueError(
                    f"the pandas indexes of {other_name} and {name} have the same values in "
                    "different orders, but rows are matched by position. Align them with "
                    f"{name}.reindex({other_name}.index), or pass {name}.to_numpy() if the "
                    "positions already match"
                )
        if not any(values.index is each for each in indexes.values()):
            indexes[name] = values.index
