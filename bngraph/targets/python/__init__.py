"""What the NumPy, PyTorch and JAX targets share."""
