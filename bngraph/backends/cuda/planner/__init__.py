"""Chooses the tiles, threads and launches of a schedule on one card. It needs no card."""
