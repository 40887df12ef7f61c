"""Axes, nodes and primitives, and the tracing of a rule into them."""
