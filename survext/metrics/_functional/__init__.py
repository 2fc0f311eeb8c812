"""The metrics as pure functions, which the public classes wrap.

Each `compute_<metric>` validates its arguments and returns an immutable `MetricResult`.
`inference.py` derives confidence intervals and p-values from any such result.
"""
