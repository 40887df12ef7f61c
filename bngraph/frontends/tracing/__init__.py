"""Runs unchanged NumPy, PyTorch or Paddle code on symbolic arrays, with symbolic sizes."""
