"""Runs each path through the skeleton once, for compute-sanitizer. It imports no PyTorch.

compute-sanitizer --tool racecheck python -m tests.backends.cuda.every_skeleton
"""

import sys

from bngraph.backends.libraries import named_library
from tests.backends.cuda.skeletons import SKELETONS


def main(backend="cuda", skeletons=SKELETONS):
    library = named_library(backend)
    if backend == "cuda":
        # Within a block of CuPy's pool, memcheck could not tell one array from the next.
        sys.modules["cupy"].cuda.set_allocator(None)
    for skeleton in skeletons:
        skeleton.check(skeleton.results(library), skeleton.results(named_library("numpy")))
        print(f"ok  {skeleton}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
