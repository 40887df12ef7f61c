"""Turns a PyTorch forward into nodes, by way of the ATen operators that `make_fx` records."""
