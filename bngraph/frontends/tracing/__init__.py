"""Runs unchanged NumPy or PyTorch code on symbolic arrays, whose sizes are symbolic too."""
