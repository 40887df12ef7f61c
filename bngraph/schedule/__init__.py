"""Fusion, what to save, and kernel plans. Nothing here needs a GPU."""
