"""The kernels as PyTorch operators: schemas, fake kernels and autograd. Not a public interface."""
