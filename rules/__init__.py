"""The shipped rules. Each holds only a forward, written against the public interface."""

from bngraph.rules.batch_norm import batch_norm

__all__ = ["batch_norm"]
