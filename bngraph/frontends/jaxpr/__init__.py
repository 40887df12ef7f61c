"""Follows JAX code through the jaxpr that it gives for symbolic shapes."""
