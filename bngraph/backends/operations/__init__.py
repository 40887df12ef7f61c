"""Runs a call as PyTorch's own operations, on a device that has no kernels."""
