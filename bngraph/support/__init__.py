"""Plumbing that several packages share. It imports nothing else of bngraph but its errors."""
