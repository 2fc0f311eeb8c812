"""The block size for plain-PyTorch code that processes a large matrix a few rows at a time."""

from torch import Tensor


def get_rows_per_block(matrix: Tensor, column_count: int) -> int:
    """Returns few enough rows to fit a CPU's cache, or enough to occupy a GPU."""
    return max(1, (2**17 if matrix.is_cpu else 2**24) // max(1, column_count))
