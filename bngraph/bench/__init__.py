"""Times bngraph beside its peers and the memory floor. It needs PyTorch."""
