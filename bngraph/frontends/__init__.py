"""Turns foreign code into nodes."""
