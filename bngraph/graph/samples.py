"""Random values for a rule's inputs."""

from collections.abc import Sequence

import numpy as np

from bngraph.graph.evaluation import Array

_UNMASKED_SHARE = 0.7


def random_values(
    role: str,
    shape: Sequence[int],
    random: np.random.Generator,
    *,
    span: tuple[float, float] | None = None,
    mean: float = 0.0,
    classes: int = 2,
) -> Array:
    """Reals are uniform over `span` if there is one. Labels are below `classes`."""
    if role == "mask":
        mask = np.asarray(random.random(shape) < _UNMASKED_SHARE)
        mask.flat[:2] = True
        return mask
    if role == "label":
        return np.asarray(random.random(shape) * classes).astype(np.int64)
    if span:
        return np.asarray(random.uniform(*span, shape))
    if role == "param":
        # Away from zero, where dividing by a scale would magnify rounding.
        return np.asarray(np.copysign(random.uniform(0.5, 2, shape), random.uniform(-1, 2, shape)))
    return np.asarray(random.normal(mean, 1, shape))
