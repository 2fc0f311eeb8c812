"""The pairs of the concordance index as dense masks. Element [i, j] has event i and partner j."""

import torch


def compute_comparable_mask(event, time, start=None, strata=None, weight=None):
    event = event.bool()
    mask = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
    if start is not None:
        mask &= start < time[:, None]
    if strata is not None:
        mask &= strata[:, None] == strata
    if weight is not None:
        mask &= (weight[:, None] != 0) & (weight != 0)
    return mask


def compute_pair_masks(risk, comparable, tolerance):
    """Returns (3, n, n): concordant, tied and comparable. Row i has all risks at the time of i."""
    difference = risk.diagonal()[:, None].double() - risk.double()
    is_higher, is_lower = difference > tolerance, difference < -tolerance
    masks = [comparable & is_higher, comparable & ~is_higher & ~is_lower, comparable]
    return torch.stack(masks).double()
