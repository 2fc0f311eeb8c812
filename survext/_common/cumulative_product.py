"""A cumulative product that repeats bit for bit on CUDA.

There, `cumprod` of a vector multiplies in an order that depends on the scheduling of its blocks.
Along the rows of a matrix the order is fixed.
"""

from torch import Tensor
from torch.nn.functional import pad

_BLOCK_SIZE = 1024


def multiply_in_blocks(factors: Tensor) -> Tensor:
    """Returns the cumulative product of a vector, from those of the rows of a matrix."""
    count = len(factors)
    block_count = max(2, -(-count // _BLOCK_SIZE))  # One row would be scanned as a vector.
    padded = pad(factors, (0, block_count * _BLOCK_SIZE - count), value=1)
    products = padded.view(block_count, _BLOCK_SIZE).cumprod(1)
    if count > _BLOCK_SIZE:
        products[1:] *= multiply_in_blocks(products[:-1, -1])[:, None]
    return products.view(-1)[:count]


def multiply_cumulatively_(factors: Tensor) -> Tensor:
    """`factors.cumprod_(0)` for a vector that does not require a gradient."""
    return factors.copy_(multiply_in_blocks(factors)) if factors.is_cuda else factors.cumprod_(0)
