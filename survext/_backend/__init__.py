"""The native module: loading it, selecting its kernels for a device, and preparing its tensors.

The native module does not link against torch. Every tensor passes through `TensorReader` in
csrc/binding, which reads its address and layout through torch's Python API, and raises TypeError or
ValueError if a kernel cannot read it as it is. No Python code handles an address.
"""
